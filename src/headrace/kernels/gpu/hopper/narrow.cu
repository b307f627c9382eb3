// Paged attention for the narrow items of runs.py: up to 16 queries, which only stream keys.
//
// A program stays on its multiprocessor and walks one run, with a warp for each KV head. A further
// warp fetches 16 keys and values of all heads at a time. It goes ahead into the next item, and fills
// the ring before the previous kernel ends, so memory stays busy from one product to the next.

constexpr int kPanelBytes = BOX_PARTS * kBoxKeys * 128;  // a part is one head's keys, or its values
constexpr int kStageBytes = 2 * KV_HEADS * kBoxKeys * DIM * 2;
constexpr int kMerged = 8;  // partial results whose loads wait together

using Ring = StageRing<STAGES, kStageBytes, 0>;

DEVICE int lane() { return threadIdx.x % 32; }

// If the wide kernel has items, it lets this one start only once queries and keys are written.
DEVICE void await_queries_and_keys(const Arguments& a) {
  if (a.work[WIDE_COUNT] == 0) wait_for_previous_kernel();
}

// With its range cut to what its tokens really see.
struct Item {
  const int* fields;
  int first, count, low, high;

  DEVICE Item(const Arguments& a, int index) {
    fields = a.work + HEADER + (a.work[WIDE_COUNT] + index) * FIELDS;
    first = fields[FIRST], count = fields[COUNT], low = fields[LOW];
    int token = first + min(lane(), count - 1);
    high = min(__reduce_max_sync(~0u, max(a.visible[token], a.places[token] + 1)), fields[HIGH]);
  }
};

DEVICE void fetch(const Arguments& a, Ring ring) {
  int index = blockIdx.x;
  prefetch_map(&a.slot_map);
  do {
    const int* fields = a.work + HEADER + (a.work[WIDE_COUNT] + index) * FIELDS;
    auto find_pages = [&](int key) {  // of the next 32 boxes
      return a.table[fields[ROW] * a.row_pages + min((key + lane() * kBoxKeys) / a.page_size, a.row_pages - 1)];
    };
    int pages = find_pages(fields[LOW]);
    Item item(a, index);
    int settled = a.places[item.first] - a.tokens;  // other rows of the step may write its prefix
    for (int key = item.low, box = 0; key < item.high; key += kBoxKeys, ring.advance()) {
      int first_part = __shfl_sync(~0u, pages, box) * 2 * KV_HEADS;
      if (++box == 32) box = 0, pages = find_pages(key + kBoxKeys);
      if (key + kBoxKeys > settled) await_queries_and_keys(a);
      barrier_wait(ring.emptied(), ring.parity ^ 1);
      if (lane() == 0) barrier_arrive_expecting(ring.filled(), kStageBytes);
      __syncwarp();
      if (lane() < 2 * KV_HEADS / BOX_PARTS)
        copy_panels(ring.boxes() + lane() * kPanels * kPanelBytes, &a.slot_map, key % a.page_size, 0,
                    ring.filled(), first_part + lane() * BOX_PARTS);
    }
    index = fields[NEXT];
  } while (index);
}

// One KV head's running softmax over an item. A thread has two queries, 8 rows apart.
struct Queries {
  int kv_head = threadIdx.x / 32, token[2], visible[2];
  u64 tree[2];
  u32 q[DIM / 4];
  float mixed[DIM / 2] = {}, peak[2] = {kFloor, kFloor}, mass[2] = {};

  DEVICE static int row(int half) { return lane() / 4 + 8 * half; }
  DEVICE static int column() { return lane() % 4 * 2; }
  DEVICE int head(int row) const { return kv_head * GROUP + row % GROUP; }

  DEVICE Queries(const Arguments& a, const Item& item) {
    UNROLL for (int half = 0; half < 2; half++) {
      token[half] = item.first + min(row(half) / GROUP, item.count - 1);
      visible[half] = a.visible[token[half]], tree[half] = a.ancestors[token[half]];
    }
    // No later kernel reads keys early before all that earlier ones wrote is there.
    await_queries_and_keys(a), let_next_kernel_start();
    UNROLL for (int half = 0; half < 2; half++) {
      const u16* own = a.queries + u64(token[half]) * a.query_stride + head(row(half)) * DIM + column();
      UNROLL for (int j = 0; j < DIM / 8; j++) q[2 * j + half] = __ldcg((const u32*)(own + 8 * j));
    }
  }

  DEVICE u32 chunk_at(u32 stage, int side, int key, int chunk) const {
    int part = side * KV_HEADS + kv_head, panel = part / BOX_PARTS * kPanels + chunk / 8;
    return stage + panel * kPanelBytes + (part % BOX_PARTS * kBoxKeys + key) * 128 + (chunk ^ key) % 8 * 16;
  }

  DEVICE void fold(u32 stage, int first_key, int high, float scale) {
    float scores[2][4] = {};
    UNROLL for (int k = 0; k < DIM / 16; k++) {
      u32 keys[4];
      load_matrices(keys, chunk_at(stage, 0, lane() % 8 + lane() / 16 * 8, 2 * k + lane() / 8 % 2));
      UNROLL for (int n = 0; n < 2; n++)
        multiply_in_warp(scores[n], q[4 * k], q[4 * k + 1], q[4 * k + 2], q[4 * k + 3], keys + 2 * n);
    }
    int own_key = first_key + column();
    u32 weights[4];
    UNROLL for (int half = 0; half < 2; half++) {
      float own[4], top = peak[half];
      UNROLL for (int i = 0; i < 4; i++) {
        int key = own_key + i / 2 * 8 + i % 2, beyond = key - visible[half];
        bool seen = key < high && (beyond < 0 || (beyond < 64 && tree[half] >> beyond & 1));
        own[i] = seen ? scores[i / 2][2 * half + i % 2] * scale : negative_infinity();
        top = fmaxf(top, own[i]);
      }
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      float fade = fast_exp2(peak[half] - top);
      peak[half] = top, mass[half] *= fade;
      UNROLL for (int i = 0; i < 4; i++) mass[half] += own[i] = fast_exp2(own[i] - top);
      weights[half] = pack(own[0], own[1]), weights[2 + half] = pack(own[2], own[3]);
      UNROLL for (int i = 0; i < DIM / 4; i++) mixed[i / 2 * 4 + 2 * half + i % 2] *= fade;
    }
    // Slots past a row's end may hold NaN, which a weight of zero would not hide.
    auto real = [&](int key) { return key + 1 < high ? ~0u : key < high ? 0xffffu : 0u; };
    UNROLL for (int k = 0; k < DIM / 16; k++) {
      u32 values[4];
      load_transposed(values, chunk_at(stage, 1, lane() % 16, 2 * k + lane() / 16));
      UNROLL for (int i = 0; i < 4; i++) values[i] &= real(own_key + i % 2 * 8);
      UNROLL for (int n = 0; n < 2; n++)
        multiply_in_warp(*(float(*)[4])(mixed + 8 * k + 4 * n), weights[0], weights[1], weights[2], weights[3],
                         values + 2 * n);
    }
  }

  DEVICE u64 first_cell(const Item& item, int row) const {
    return u64(item.fields[FIRST_PART] + row / GROUP * item.fields[PARTS]) * kQueryHeads + head(row);
  }

  DEVICE void write(const Arguments& a, const Item& item) const {
    UNROLL for (int half = 0; half < 2; half++) {
      Result result(mixed + 2 * half, mass[half], peak[half]);
      if (row(half) >= item.count * GROUP) continue;
      if (item.fields[PARTS]) result.write_part(a, first_cell(item, row(half)) + item.fields[PART] * kQueryHeads);
      else result.write_whole(a, u64(token[half]) * kQueryHeads + head(row(half)));
    }
  }

  DEVICE bool is_last_split(const Arguments& a, const Item& item) const {
    int* counter = a.arrivals + item.fields[FIRST_PART] * KV_HEADS + kv_head;
    int before = 0, others = item.fields[SPLITS] - 1;
    __syncwarp();
    if (lane() == 0 && others && (before = count_arrival(counter)) == others) *counter = 0;
    __syncwarp();
    return __shfl_sync(~0u, before, 0) == others;
  }

  // Eight lanes take a row.
  DEVICE void merge(const Arguments& a, const Item& item) const {
    int parts = item.fields[PARTS];
    if (parts > item.fields[SPLITS]) wait_for_previous_kernel();  // the others are of wide items
    for (int row = lane() / 8; row < item.count * GROUP; row += 4) {
      float4 sums[DIM / 32] = {};
      float top = kFloor, total = 0;
      for (int first = 0; first < parts; first += kMerged) {
        float levels[kMerged];
        float4 values[kMerged][DIM / 32];
        UNROLL for (int i = 0; i < kMerged; i++) {
          u64 cell = first_cell(item, row) + (first + i) * kQueryHeads;
          bool real = first + i < parts;
          levels[i] = real ? __ldcg(a.part_lse + cell) : negative_infinity();
          UNROLL for (int j = 0; j < DIM / 32; j++)
            values[i][j] = real ? __ldcg((const float4*)(a.parts + cell * DIM) + lane() % 8 + 8 * j) : float4{};
        }
        UNROLL for (int i = 0; i < kMerged; i++) {
          float higher = fmaxf(top, levels[i]), fade = fast_exp2(top - higher), weight = fast_exp2(levels[i] - higher);
          top = higher, total = total * fade + weight;
          UNROLL for (int j = 0; j < DIM / 32; j++) sums[j] = sums[j] * fade + values[i][j] * weight;
        }
      }
      u64 cell = u64(item.first + row / GROUP) * kQueryHeads + head(row);
      float share = total == 0 ? 0 : __frcp_rn(total);
      UNROLL for (int j = 0; j < DIM / 32; j++) ((uint2*)(a.out + cell * DIM))[lane() % 8 + 8 * j] = pack(sums[j] * share);
      if (a.lse && lane() % 8 == 0) a.lse[cell] = (top + __log2f(total)) * kLn2;
    }
    __syncwarp();
  }
};

DEVICE void compute(const Arguments& a, Ring ring) {
  int index = blockIdx.x;
  do {
    Item item(a, index);
    Queries queries(a, item);
    for (int key = item.low; key < item.high; key += kBoxKeys, ring.advance()) {
      barrier_wait(ring.filled(), ring.parity);
      queries.fold(ring.boxes(), key, item.high, a.scale);
      __syncwarp();
      barrier_arrive_for_warp(ring.emptied());
    }
    queries.write(a, item);
    if (item.fields[PARTS] && queries.is_last_split(a, item)) queries.merge(a, item);
    index = item.fields[NEXT];
  } while (index);
}

extern "C" __global__ void __launch_bounds__(32 * KV_HEADS + 32, 1) attend_narrow(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Ring ring{u32(__cvta_generic_to_shared(memory))};
  if (threadIdx.x < STAGES) {
    barrier_init(ring.filled() + threadIdx.x * 16, 1);
    barrier_init(ring.emptied() + threadIdx.x * 16, KV_HEADS);
    fence_shared();
  }
  __syncthreads();
  if (blockIdx.x < a.work[RUN_COUNT]) {
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) == KV_HEADS) fetch(a, ring);
    else compute(a, ring);
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();
}
