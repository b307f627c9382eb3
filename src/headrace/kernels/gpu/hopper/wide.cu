// Paged attention for the wide items of work.py: 128 queries against tiles of 128 keys.
//
// One warpgroup fetches pages with the copy engine. Two take 64 queries each, and take turns at the
// tensor cores, so that one's softmax runs under the other's products. A program stays on its
// multiprocessor and walks the items, fetching for the next while it finishes this one. Scores are
// in base 2.

constexpr int kBoxKeys = 16;
constexpr int kPanels = DIM / 64;
constexpr int kQueryHeads = GROUP * KV_HEADS;
constexpr float kFloor = -1e30f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr int kTileKeys = 128;
constexpr int kPanelBytes = kTileKeys * 128;
constexpr int kTileBytes = kPanels * kPanelBytes;
constexpr int kComputeWarps = 8;

struct Arguments {
  TensorMap slot_map;
  const u16 *queries, *slots;
  const int *table, *work, *places, *visible;
  const u64* ancestors;
  u16* out;
  float *lse, *parts, *part_lse;
  int query_stride, row_pages, page_size, slot_count;
  float scale;
};

// Going back and forth over the jobs, which are sorted by length, evens out the programs.
#define FOR_EACH_JOB(index)                                                                  \
  for (int index = blockIdx.x, stride = 2 * (gridDim.x - blockIdx.x) - 1,                    \
           jobs = a.work[WIDE_COUNT] * KV_HEADS;                                             \
       index < jobs; index += stride, stride = 2 * gridDim.x - stride)

// A page holds the keys of each head, and then the values of each.
DEVICE int key_slot(const Arguments& a, const int* page_ids, int part, u32 key) {
  return (page_ids[key / a.page_size] * 2 * KV_HEADS + part) * a.page_size + key % a.page_size;
}

// One query's softmax, which four threads hold. `sums` is laid out as a product leaves it.
struct Result {
  const float* sums;
  float share, level;

  DEVICE Result(const float* sums, float mass, float peak) : sums(sums) {
    mass += __shfl_xor_sync(~0u, mass, 1);
    mass += __shfl_xor_sync(~0u, mass, 2);
    share = mass == 0 ? 0 : __frcp_rn(mass), level = peak + __log2f(mass);
  }
  DEVICE void write_part(const Arguments& a, u64 cell) const {
    float2* target = (float2*)(a.parts + cell * DIM) + threadIdx.x % 4;
    UNROLL for (int j = 0; j < DIM / 8; j++)
      target[4 * j] = make_float2(sums[4 * j] * share, sums[4 * j + 1] * share);
    if (threadIdx.x % 4 == 0) a.part_lse[cell] = level;
  }
  DEVICE void write_whole(const Arguments& a, u64 cell) const {
    u32* target = (u32*)(a.out + cell * DIM) + threadIdx.x % 4;
    UNROLL for (int j = 0; j < DIM / 8; j++)
      target[4 * j] = pack(sums[4 * j] * share, sums[4 * j + 1] * share);
    if (a.lse && threadIdx.x % 4 == 0) a.lse[cell] = level * kLn2;
  }
};

// An item for one KV head, with its range cut to what its tokens really see.
struct Job {
  const int *fields, *members;  // no members: the tokens are consecutive and get whole results
  int kv_head, first, count, low, high, tiles;

  DEVICE Job(const Arguments& a, int index) {
    fields = a.work + HEADER + index / KV_HEADS * FIELDS;
    kv_head = index % KV_HEADS;
    first = fields[FIRST], count = fields[COUNT], low = fields[LOW];
    members = fields[PART] < 0 ? nullptr : a.work + a.work[MEMBERS_START] + 2 * first;
    int last = token(count - 1);
    high = max(a.visible[last], a.places[last] + 1);
    if (members) high = min(high, fields[HIGH]);
    tiles = max((high - low + kTileKeys - 1) / kTileKeys, 1);
  }
  DEVICE int token(int nth) const { return members ? members[2 * nth] : first + nth; }
};

// One side's position in a ring of tiles: there is one ring for keys and one for values.
struct Ring {
  u32 tiles, barriers;
  int stage = 0, parity = 0;

  DEVICE Ring(u32 shared, int side)
      : tiles(shared + side * STAGES * kTileBytes),
        barriers(shared + 2 * STAGES * kTileBytes + side * STAGES * 16) {}
  DEVICE u32 tile() const { return tiles + stage * kTileBytes; }
  DEVICE u32 filled() const { return barriers + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void release() {
    barrier_arrive_for_warp(emptied());
    advance();
  }
};

// Slots past a row's end may hold NaN, which a weight of zero would not hide. So the last,
// partial box of values is copied by hand, with zeros after it.
DEVICE void copy_partial_box(u32 target, const u16* slots, int keys) {
  constexpr int kChunks = DIM / 8;
  int chunk = threadIdx.x % kChunks;
  _Pragma("unroll 2") for (int key = threadIdx.x % 32 / kChunks; key < kBoxKeys; key += 32 / kChunks) {
    uint4 values = {};
    if (key < keys) values = __ldcg((const uint4*)(slots + key * DIM) + chunk);
    store_shared(target + chunk / 8 * kPanelBytes + key * 128 + (chunk ^ key) % 8 * 16, values);
  }
  fence_shared();
  __syncwarp();
}

// A warp starts its copies one after another, and one warp alone could not keep up. So each of
// four takes half of a tile of keys or of values.
DEVICE void fetch(const Arguments& a, u32 shared) {
  constexpr int kBoxes = kTileKeys / kBoxKeys / 2, kBoxBytes = kBoxKeys * 128;
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  int side = warp / 2, first_box = warp % 2 * kBoxes;
  int box = first_box + lane % kBoxes, panel = lane / kBoxes;
  Ring ring(shared, side);
  FOR_EACH_JOB(index) {
    Job job(a, index);
    const int* page_ids = a.table + job.fields[ROW] * a.row_pages;
    for (int tile = 0; tile < job.tiles; tile++, ring.advance()) {
      int key = job.low + tile * kTileKeys + box * kBoxKeys, left = job.high - key;
      int slot = left > 0 ? key_slot(a, page_ids, side * KV_HEADS + job.kv_head, key) : a.slot_count;
      // The narrow items run beside these, and rely on this wait instead of one of their own.
      if (tile == 0) wait_for_previous_kernel(), let_next_kernel_start();

      barrier_wait(ring.emptied(), ring.parity ^ 1);
      bool partial = side == 1 && left > 0 && left < kBoxKeys;
      int partial_lane = __ffs(__ballot_sync(~0u, partial)) - 1, bytes = kTileBytes / 2;
      if (panel < kPanels && !partial)
        copy_box(ring.tile() + panel * kPanelBytes + box * kBoxBytes, &a.slot_map, panel * 64, slot,
                 ring.filled());
      if (partial_lane >= 0) {
        const u16* source = a.slots + u64(__shfl_sync(~0u, slot, partial_lane)) * DIM;
        copy_partial_box(ring.tile() + (first_box + partial_lane) * kBoxBytes, source,
                         __shfl_sync(~0u, left, partial_lane));
        bytes -= kPanels * kBoxBytes;
      }
      if (lane == 0) barrier_arrive_expecting(ring.filled(), bytes);
    }
  }
}

// A thread's share of a running softmax: two queries, 8 rows apart.
struct Queries {
  u32 q[DIM / 4];
  u32 weights[kTileKeys / 4];
  float scores[kTileKeys / 2];
  float mixed[DIM / 2];
  float peak[2], mass[2], fade[2];
  int token[2], visible[2];

  static DEVICE int row(int half) { return (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4 + 8 * half; }
  static DEVICE int column() { return threadIdx.x % 4 * 2; }

  DEVICE void load(const Arguments& a, const Job& job) {
    UNROLL for (int half = 0; half < 2; half++) {
      token[half] = job.token(min(row(half) / GROUP, job.count - 1));
      visible[half] = min(a.visible[token[half]], job.high);
      peak[half] = kFloor, mass[half] = 0;
    }
    wait_for_previous_kernel();
    UNROLL for (int half = 0; half < 2; half++) {
      int head = job.kv_head * GROUP + row(half) % GROUP;
      const u16* own = a.queries + u64(token[half]) * a.query_stride + head * DIM + column();
      UNROLL for (int j = 0; j < DIM / 8; j++) q[2 * j + half] = *(const u32*)(own + 8 * j);
    }
    UNROLL for (int i = 0; i < DIM / 2; i++) mixed[i] = 0;
  }

  DEVICE void start_scores(const Ring& keys) {
    u64 tile = describe(keys.tile(), 16);
    products_begin();
    UNROLL for (int k = 0; k < DIM / 16; k++)
      multiply<0>(scores, q + 4 * k, tile + ((k / 4 * kPanelBytes + k % 4 * 32) >> 4), k > 0);
    products_commit();
  }

  DEVICE void start_mixing(const Ring& values) {
    u64 tile = describe(values.tile(), kPanelBytes);
    products_begin();
    UNROLL for (int k = 0; k < kTileKeys / 16; k++)
      multiply<1>(mixed, weights + 4 * k, tile + (k * 16 * 128 >> 4), true);
    products_commit();
  }

  DEVICE void mask(const Arguments& a, int first_key, int high) {
    UNROLL for (int half = 0; half < 2; half++) {
      int leading = visible[half] - first_key - column(), in_range = high - visible[half];
      u64 tree = a.ancestors[token[half]];
      if (in_range < 64) tree &= (u64(1) << in_range) - 1;
      // Bit 2j + i says whether this query sees column 8j + i of this thread's.
      u32 seen = leading > 121 ? ~0u : leading <= 0 ? 0 : (1u << (leading / 8 * 2 + min(leading % 8, 2))) - 1;
      for (; tree; tree &= tree - 1) {
        u32 key = leading + __ffsll(tree) - 1;
        if (key < kTileKeys && key % 8 < 2) seen |= 1u << (key / 8 * 2 + key % 8);
      }
      UNROLL for (int i = 0; i < 32; i++)
        if (!(seen >> i & 1)) scores[i / 2 * 4 + 2 * half + i % 2] = negative_infinity();
    }
  }

  DEVICE void softmax(float scale) {
    UNROLL for (int half = 0; half < 2; half++) {
      float top = fmaxf(scores[2 * half], scores[2 * half + 1]);
      UNROLL for (int i = 2; i < 32; i++) top = fmaxf(top, scores[i / 2 * 4 + 2 * half + i % 2]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top = fmaxf(peak[half], top * scale);
      fade[half] = fast_exp2(peak[half] - top);
      peak[half] = top;
      mass[half] *= fade[half];
    }
    UNROLL for (int i = 0; i < 64; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
      mass[i / 2 % 2] += scores[i];
    }
  }

  DEVICE void keep_weights() {
    UNROLL for (int i = 0; i < 32; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
    pin(weights);
  }

  DEVICE void fade_mixed() {
    UNROLL for (int i = 0; i < DIM / 2; i++) mixed[i] *= fade[i / 2 % 2];
    pin(mixed);
  }

  DEVICE void write(const Arguments& a, const Job& job) {
    UNROLL for (int half = 0; half < 2; half++) {
      Result result(mixed + 2 * half, mass[half], peak[half]);
      int nth = row(half) / GROUP, head = job.kv_head * GROUP + row(half) % GROUP;
      if (nth >= job.count) continue;
      if (job.members)
        result.write_part(a, u64(job.members[2 * nth + 1] + job.fields[PART]) * kQueryHeads + head);
      else result.write_whole(a, u64(token[half]) * kQueryHeads + head);
    }
  }
};

DEVICE void compute(const Arguments& a, u32 shared, int warpgroup) {
  Ring keys(shared, 0), values(shared, 1);
  int own_turn = warpgroup, other_turn = 3 - warpgroup;
  if (warpgroup == 2) pass_turn(other_turn);
  Queries queries;
  FOR_EACH_JOB(index) {
    Job job(a, index);
    int all_see = min(a.visible[job.token(0)], job.high);
    queries.load(a, job);

    barrier_wait(keys.filled(), keys.parity);
    queries.start_scores(keys);
    products_wait<0>();
    pin(queries.scores);
    keys.release();
    if (job.low + kTileKeys > all_see) queries.mask(a, job.low, job.high);
    queries.softmax(a.scale);
    queries.keep_weights();
    if (job.tiles > 1) barrier_wait(keys.filled(), keys.parity);

    // The scores of one tile are made, and turned into weights, while the last tile is mixed in.
    for (int tile = 1; tile < job.tiles; tile++) {
      await_turn(own_turn);
      queries.start_scores(keys);
      queries.fade_mixed();
      barrier_wait(values.filled(), values.parity);
      queries.start_mixing(values);
      pass_turn(other_turn);
      products_wait<1>();
      pin(queries.scores);
      keys.release();
      int first_key = job.low + tile * kTileKeys;
      if (first_key + kTileKeys > all_see) queries.mask(a, first_key, job.high);
      queries.softmax(a.scale);
      pin(queries.scores);
      // Waiting here also keeps the assembler from moving the next wait above the softmax.
      if (tile + 1 < job.tiles) barrier_wait(keys.filled(), keys.parity);
      products_wait<0>();
      pin(queries.mixed);
      pin(queries.weights);
      values.release();
      queries.keep_weights();
    }

    queries.fade_mixed();
    barrier_wait(values.filled(), values.parity);
    queries.start_mixing(values);
    products_wait<0>();
    pin(queries.mixed);
    values.release();
    queries.write(a, job);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Arguments a) {
  extern __shared__ char memory[];
  u32 shared = (u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u;
  if (a.work[WIDE_COUNT] == 0) let_next_kernel_start();
  if (threadIdx.x < 2 * STAGES) {
    u32 pair = Ring(shared, 0).barriers + threadIdx.x * 16;
    barrier_init(pair, 2);
    barrier_init(pair + 8, kComputeWarps);
    fence_shared();
  }
  __syncthreads();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    give_up_registers<40>();
    fetch(a, shared);
    if (blockIdx.x == 0) wait_for_previous_kernel();
  } else {
    take_registers<232>();
    compute(a, shared, warpgroup);
  }
}
