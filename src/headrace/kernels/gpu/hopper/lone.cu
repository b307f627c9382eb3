// Paged attention for a step of one token. It has few bytes to read and all else waits for it, so
// what counts is the path from the previous kernel's end: one load, a few instructions, one handover.
//
// A warp takes tiles of 16 keys straight into registers, the first before that kernel ends. Channels
// meet the tensor cores in whatever order makes the loads wide. Scores are in base 2.
// A head's programs hand their parts to the last of them without a fence or a counter: a slot holds
// kVacant until it is written, and whoever reads it makes it vacant again.

constexpr int kWarps = 8, kTileKeys = 16, kBatch = 4;
constexpr int kMerging = GROUP * DIM / 4;  // threads that each have four channels of one head
constexpr float kFloor = -1e30f;
constexpr u32 kVacant = ~0u;  // a NaN that no arithmetic yields

struct Arguments {
  const u16 *queries, *slots;
  const int *table, *work, *places, *visible;
  const u64* ancestors;
  u16* out;
  float4* parts;
  int row_pages;
  float scale;
};

struct Tile {
  uint4 keys[2][DIM / 32], values[4][DIM / 64];

  // Slots past a row's end may hold NaN, which a weight of zero would not hide.
  DEVICE void load(const Arguments& a, int page, int first, int end) {
    int lane = threadIdx.x % 32;
    u64 slot = (u64(page) * 2 * KV_HEADS + blockIdx.x % KV_HEADS) * PAGE + u32(first) % PAGE;
    auto chunk = [&](int side, int key, int index) {
      const uint4* chunks = (const uint4*)(a.slots + (slot + side * KV_HEADS * PAGE) * DIM);
      return first + key < end ? __ldcg(chunks + key * DIM / 8 + index) : uint4{};
    };
    UNROLL for (int n = 0; n < 2; n++)
      UNROLL for (int i = 0; i < DIM / 32; i++) keys[n][i] = chunk(0, 8 * n + lane / 4, 4 * i + lane % 4);
    UNROLL for (int n = 0; n < 4; n++)
      UNROLL for (int i = 0; i < DIM / 64; i++) values[n][i] = chunk(1, own_key(n), 8 * i + lane / 4);
  }

  // The keys of which a thread holds the values, and the scores of head lane / 4.
  DEVICE static int own_key(int n) { return n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2; }
};

// One warp's running softmax. `mixed` is of heads 2 (lane % 4) and the next.
struct Softmax {
  float peak = kFloor, mass = 0, mixed[DIM / 16][4] = {};

  DEVICE void fold(const Tile& tile, const uint4 (&queries)[DIM / 32], u32 seen, float scale) {
    float dots[2][2][4] = {}, scores[4];
    UNROLL for (int i = 0; i < DIM / 32; i++)
      UNROLL for (int n = 0; n < 2; n++) {
        multiply_in_warp(dots[n][0], queries[i].x, 0, queries[i].y, 0, &tile.keys[n][i].x);
        multiply_in_warp(dots[n][1], queries[i].z, 0, queries[i].w, 0, &tile.keys[n][i].z);
      }
    float top = peak;
    UNROLL for (int n = 0; n < 4; n++) {
      float score = (dots[n / 2][0][n % 2] + dots[n / 2][1][n % 2]) * scale;
      scores[n] = seen >> Tile::own_key(n) & 1 ? score : negative_infinity();
      top = fmaxf(top, scores[n]);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
    float fade = fast_exp2(peak - top), fades[2];
    peak = top, mass *= fade;
    UNROLL for (int n = 0; n < 4; n++) mass += scores[n] = fast_exp2(scores[n] - top);
    UNROLL for (int i = 0; i < 2; i++) fades[i] = __shfl_sync(~0u, fade, threadIdx.x % 4 * 8 + 4 * i);
    u32 weights[2] = {pack(scores[0], scores[1]), pack(scores[2], scores[3])};
    UNROLL for (int j = 0; j < DIM / 16; j++) {
      auto word = [&](int n) { return (&tile.values[n][j / 4].x)[j % 4]; };
      UNROLL for (int i = 0; i < 4; i++) mixed[j][i] *= fades[i % 2];
      multiply_in_warp(mixed[j], __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                       __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632), weights);
    }
  }
};

// Four channels of one head over some keys.
struct Part {
  float4 mixed = {};
  float peak = kFloor, mass = 0;

  template <int Count>
  DEVICE void add(const Part (&others)[Count]) {
    float top = peak;
    UNROLL for (const Part& other : others) top = fmaxf(top, other.peak);
    Part before = *this;
    *this = {{}, top, 0};
    add_faded(before);
    UNROLL for (const Part& other : others) add_faded(other);
  }
  DEVICE void add_faded(const Part& other) {
    float fade = fast_exp2(other.peak - peak);
    mixed.x += fade * other.mixed.x, mixed.y += fade * other.mixed.y;
    mixed.z += fade * other.mixed.z, mixed.w += fade * other.mixed.w;
    mass += fade * other.mass;
  }

  DEVICE void write(float4* slot) const { store_at_once(slot, mixed), store_at_once(slot + 1, {peak, mass}); }
  DEVICE void read(const float4* slot) {
    float4 rest = load_at_once(slot + 1);
    mixed = load_at_once(slot), peak = rest.x, mass = rest.y;
  }
  DEVICE bool is_written() const {
    auto bits = [](float a, float b) { return max(__float_as_uint(a), __float_as_uint(b)); };
    return max(bits(peak, mass), max(bits(mixed.x, mixed.y), bits(mixed.z, mixed.w))) != kVacant;
  }
};

DEVICE Part merge_warps(Softmax& own) {
  __shared__ float4 mixed[kWarps][GROUP][DIM / 4 + 1];
  __shared__ float2 levels[kWarps][GROUP];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  own.mass += __shfl_xor_sync(~0u, own.mass, 1);
  own.mass += __shfl_xor_sync(~0u, own.mass, 2);
  if (lane % 4 == 0 && lane / 4 < GROUP) levels[warp][lane / 4] = {own.peak, own.mass};
  UNROLL for (int i = 0; i < 2; i++)
    UNROLL for (int j = 0; j < DIM / 16; j += 2)
      if (int head = lane % 4 * 2 + i; head < GROUP)
        mixed[warp][head][j / 4 * 16 + lane / 4 * 2 + j / 2 % 2] = {
            own.mixed[j][i], own.mixed[j][i + 2], own.mixed[j + 1][i], own.mixed[j + 1][i + 2]};
  __syncthreads();
  int head = min(threadIdx.x / (DIM / 4), GROUP - 1);
  Part total, parts[kWarps];
  UNROLL for (int i = 0; i < kWarps; i++)
    parts[i] = {mixed[i][head][threadIdx.x % (DIM / 4)], levels[i][head].x, levels[i][head].y};
  total.add(parts);
  return total;
}

DEVICE float4* slot_of(const Arguments& a, int split) {
  return a.parts + ((split * KV_HEADS + blockIdx.x % KV_HEADS) * kMerging + threadIdx.x) * 2;
}

DEVICE void collect(const Arguments& a, Part& total, int count) {
  for (int first = 0; first < count; first += kBatch) {
    Part parts[kBatch];
    for (bool written = false; !written;) {
      written = true;
      UNROLL for (int i = 0; i < kBatch; i++)
        if (first + i < count) parts[i].read(slot_of(a, first + i));
      UNROLL for (const Part& part : parts) written &= part.is_written();
    }
    total.add(parts);
    float vacant = __uint_as_float(kVacant);
    UNROLL for (int i = 0; i < kBatch; i++)
      if (first + i < count) Part{{vacant, vacant, vacant, vacant}, vacant, vacant}.write(slot_of(a, first + i));
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps) attend_lone(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  constexpr int kRoundKeys = kWarps * kTileKeys;
  const int* page_ids = a.table + a.work[HEADER + ROW] * a.row_pages;
  int visible = *a.visible, place = *a.places, end = max(max(visible, place + 1), 1);
  u64 ancestors = *a.ancestors;
  int split = blockIdx.x / KV_HEADS, kv_head = blockIdx.x % KV_HEADS, lane = threadIdx.x % 32;
  bool wanted = min(a.work[NARROW_COUNT], a.work[HEADER + HIGH]) > 0;
  int splits = wanted ? min(gridDim.x / KV_HEADS, (end + kRoundKeys - 1) / kRoundKeys) : 0;
  if (split >= splits) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  int first = split * kRoundKeys + threadIdx.x / 32 * kTileKeys;
  auto page_at = [&](int key) { return key < end ? page_ids[u32(key) / PAGE] : 0; };
  int page = page_at(first);
  Tile tile;
  tile.load(a, page, first, end);

  wait_for_previous_kernel();
  if (u32(place - first) < kTileKeys) tile.load(a, page, first, end);  // it has the token's own key
  uint4 queries[DIM / 32] = {};
  UNROLL for (int i = 0; i < DIM / 32; i++)
    if (lane / 4 < GROUP)
      queries[i] = __ldcg((const uint4*)(a.queries + (kv_head * GROUP + lane / 4) * DIM) + 4 * i + lane % 4);
  Softmax softmax;
  while (first < end) {
    page = page_at(first + splits * kRoundKeys);
    int beyond = first + lane % kTileKeys - visible;
    bool seen = beyond < 0 || (beyond < min(64, end - visible) && ancestors >> beyond & 1);
    softmax.fold(tile, queries, __ballot_sync(~0u, seen), a.scale);
    if ((first += splits * kRoundKeys) < end) tile.load(a, page, first, end);
  }

  Part total = merge_warps(softmax);
  if (threadIdx.x >= kMerging) return;
  if (split < splits - 1) return total.write(slot_of(a, split));
  collect(a, total, split);
  float share = total.mass == 0 ? 0 : __frcp_rn(total.mass);
  ((uint2*)a.out)[kv_head * kMerging + threadIdx.x] = {pack(total.mixed.x * share, total.mixed.y * share),
                                                      pack(total.mixed.z * share, total.mixed.w * share)};
}
