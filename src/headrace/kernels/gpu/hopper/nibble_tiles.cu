// A few tokens times int4 weights. The weights are the left operand, which `wgmma` takes from the
// registers where they are decoded.
//
// A program has one tile, of TOKENS by 64 weight rows for each of its BANDS, and takes 256 inputs a
// step. Its four warpgroups divide the bands among them, and then each step. With two SPLITS, a pair
// of programs halves the steps, and each finishes every other token.

constexpr int kThreads = 512;  // that compute
constexpr int kRows = 64 * BANDS, kOutputs = GATED ? kRows / 2 : kRows;
constexpr int kShares = 4 / BANDS, kChunks = 8 / kShares;  // a chunk is 16 bytes of a row
constexpr int kPanelBytes = TOKENS * 128, kStageBytes = 4 * kPanelBytes + kRows * 128;
constexpr int kHandedBytes = (SPLITS - 1) * TOKENS / 2 * kRows * 4;
constexpr int kSumPitch = kRows + 4, kScalePitch = kRows + 1;  // to spread them over the banks
static_assert(!GATED || SPLITS == 1);

struct Arguments {
  TensorMap x, cells;
  u16* out;
  const u16* bias;
  const Scale* scales;
  const float *offsets, *factors;
  int tokens, outputs, steps, out_stride, stages;
};

struct Tile {
  int token, output, first_step, end_step;

  DEVICE Tile(const Arguments& a) {
    int heights = (a.tokens + TOKENS - 1) / TOKENS, index = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS;
    token = index % heights * TOKENS, output = index / heights * kOutputs;
    first_step = a.steps * split / SPLITS, end_step = a.steps * (split + 1) / SPLITS;
  }
  // Of its `row`, or the first of the last `width` that exist.
  DEVICE int weight_row(const Arguments& a, int row, int width) const {
    return min(output + row % kOutputs, a.outputs - width) + row / kOutputs * a.outputs;
  }
};

// Shared memory holds the stages, what the other program hands over, the barriers and the scales.
// At the end, each share's sums take the place of the stages.
struct Ring {
  u32 shared;
  int stages, stage = 0, parity = 0;

  DEVICE u32 tokens() const { return shared + stage * kStageBytes; }
  DEVICE u32 cells() const { return tokens() + 4 * kPanelBytes; }
  DEVICE u32 handed() const { return shared + stages * kStageBytes; }
  DEVICE u32 received() const { return handed() + kHandedBytes; }
  DEVICE u32 filled() const { return received() + 16 + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE u32 scale(int block, int row) const { return received() + 16 + stages * 16 + (block * kScalePitch + row) * 4; }
  DEVICE u32 sum(int share, int token, int row) const { return shared + ((share * TOKENS + token) * kSumPitch + row) * 4; }
  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

DEVICE void fetch_cells(const Arguments& a, const Ring& ring, int output, int step) {
  barrier_wait(ring.emptied(), ring.parity ^ 1);
  barrier_arrive_expecting(ring.filled(), kStageBytes);
  copy_panels(ring.cells(), &a.cells, output, step, ring.filled());
}

DEVICE void fetch(const Arguments& a, const Tile& tile, Ring ring) {
  int early = min(tile.first_step + a.stages, tile.end_step);
  Ring ahead = ring;
  for (int step = tile.first_step; step < early; step++, ahead.advance()) fetch_cells(a, ahead, tile.output, step);
  prefetch_map(&a.x);
  wait_for_previous_kernel();
  for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
    if (step >= early) fetch_cells(a, ring, tile.output, step);
    copy_panels(ring.tokens(), &a.x, tile.token, 4 * step, ring.filled());
  }
}

// Each block of 128 inputs gets its scale and its offset side by side, in the tokens' type.
DEVICE void keep_scales(const Arguments& a, const Tile& tile, const Ring& ring) {
  constexpr int kGroup = GROUP ? GROUP : 1;
  int groups = (a.steps * 256 + kGroup - 1) / kGroup, warp = threadIdx.x / 32;
  for (int block = threadIdx.x % 32; block < 2 * (tile.end_step - tile.first_step); block += 32) {
    u32 pairs[kRows / 16];
    UNROLL for (int i = 0; i < kRows / 16; i++) {
      int index = tile.weight_row(a, warp + 16 * i, 1) * groups + (2 * tile.first_step + block) * 128 / kGroup;
      pairs[i] = pack(GROUP ? scale_value(__ldg(a.scales + index)) : 1, OFFSETS ? __ldg(a.offsets + index) : 0);
    }
    UNROLL for (int i = 0; i < kRows / 16; i++) store_shared(ring.scale(block, warp + 16 * i), pairs[i]);
  }
  if (threadIdx.x < kRows / 8) prefetch_near(a.factors + tile.weight_row(a, threadIdx.x * 8, 1));
  sync_threads<kThreads>(1);
}

// The weights of two codes that lie 16 bits apart.
DEVICE u32 decode(u32 codes, u32 scale_and_offset) {
  u32 pair = numbers(codes);
  asm("sub.rn." ELEMENT "x2 %0, %0, %1; fma.rn." ELEMENT "x2 %0, %0, %2, %3;"
      : "+r"(pair)
      : "r"((BASE_BITS + 8) * 0x10001), "r"(__byte_perm(scale_and_offset, 0, 0x1010)), "r"(__byte_perm(scale_and_offset, 0, 0x3232)));
  return pair;
}

// A byte's low half is of its block's first 64 inputs, and its high half of the other 64.
DEVICE void accumulate(const Tile& tile, Ring ring, const int (&rows)[2], int share, float (&sums)[128]) {
  u32 own_bytes = threadIdx.x % 4 * 0x0202 + 0x0100, weights[2][2][4], scales[2];
  for (int step = 0; step < tile.end_step - tile.first_step; step++, ring.advance()) {
    barrier_wait(ring.filled(), ring.parity);
    UNROLL for (int i = 0; i < kChunks; i++) {
      int chunk = share * kChunks + i;
      auto& [low, high] = weights[i % 2];
      UNROLL for (int side = 0; side < 2; side++) {
        if (i % 4 == 0) scales[side] = load_shared_word(ring.scale(2 * step + chunk / 4, rows[side]));
        uint4 bytes = load_shared_chunk(ring.cells() + rows[side] * 128 + (chunk ^ rows[0] % 8) * 16);
        u32 codes[2] = {__byte_perm(bytes.x, bytes.y, own_bytes), __byte_perm(bytes.z, bytes.w, own_bytes)};
        UNROLL for (int k = 0; k < 2; k++)
          low[2 * k + side] = decode(codes[k], scales[side]), high[2 * k + side] = decode(codes[k] >> 4, scales[side]);
      }
      u64 x = describe(ring.tokens() + chunk / 4 * 2 * kPanelBytes, 16) + chunk % 4 * 2;
      pin(low), pin(high);
      products_begin();
      multiply_wide(sums, low, x, step + i > 0);
      multiply_wide(sums, high, x + kPanelBytes / 16, true);
      products_commit();
      i + 1 < kChunks ? products_wait<1>() : products_wait<0>();
    }
    barrier_arrive_for_warp(ring.emptied());
  }
  pin(sums);
}

DEVICE float4 total_of(const Ring& ring, int token, int row) {
  float4 total = load_shared(ring.sum(0, token, row));
  UNROLL for (int share = 1; share < kShares; share++) total = total + load_shared(ring.sum(share, token, row));
  return total;
}

DEVICE float4 finished(const Arguments& a, float4 y, int row) {
  float4 factors = __ldg((const float4*)(a.factors + row));
  y = {y.x * factors.x, y.y * factors.y, y.z * factors.z, y.w * factors.w};
  return BIASED ? y + unpack(__ldg((const uint2*)(a.bias + row))) : y;
}

// A thread takes four outputs of one token at a time.
DEVICE void write(const Arguments& a, const Tile& tile, const Ring& ring) {
  constexpr int kFours = kOutputs / 4, kCount = TOKENS / SPLITS * kFours;
  int split = blockIdx.x % SPLITS;
  if (SPLITS > 1) {
    for (int i = threadIdx.x; i < kCount; i += kThreads)
      send_to_other(ring.handed() + i * 16, total_of(ring, i / kFours * 2 + 1 - split, i % kFours * 4), ring.received());
    barrier_wait(ring.received(), 0);
  }
  for (int i = threadIdx.x; i < kCount; i += kThreads) {
    int token = i / kFours * SPLITS + split, row = i % kFours * 4;
    if (tile.token + token >= a.tokens || tile.output + row >= a.outputs) continue;
    uint2* target = (uint2*)(a.out + u64(tile.token + token) * a.out_stride + tile.output + row);
    float4 residual = unpack(ADD ? __ldcg(target) : uint2{}), y = total_of(ring, token, row);
    y = finished(a, SPLITS > 1 ? y + load_shared(ring.handed() + i * 16) : y, tile.output + row);
    if (GATED) {
      float4 v = finished(a, total_of(ring, token, row + kOutputs), tile.output + row + a.outputs);
      y = {gated(y.x, v.x), gated(y.y, v.y), gated(y.z, v.z), gated(y.w, v.w)};
    }
    *target = pack(y + residual);
  }
}

DEVICE void compute(const Arguments& a, const Tile& tile, const Ring& ring, int warpgroup) {
  keep_scales(a, tile, ring);
  if (SPLITS > 1) await_pair();
  int share = warpgroup / BANDS, first = threadIdx.x / 32 % (4 * BANDS) * 16 + threadIdx.x % 32 / 4;
  int rows[2] = {first, first + 8};
  float sums[128];
  accumulate(tile, ring, rows, share, sums);
  sync_threads<kThreads>(1);
  UNROLL for (int i = 0; i < TOKENS / 2; i++)
    store_shared(ring.sum(share, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, rows[i / 2 % 2]), __float_as_uint(sums[i]));
  sync_threads<kThreads>(1);
  wait_for_previous_kernel();
  write(a, tile, ring);
}

extern "C" __global__ void
#if SPLITS > 1
    __cluster_dims__(2, 1, 1)
#endif
    __launch_bounds__(kThreads + 32, 1) nibble_tiles(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Ring ring{u32(__cvta_generic_to_shared(memory)), a.stages};
  let_next_kernel_start();
  if (threadIdx.x < a.stages) {
    barrier_init(ring.filled() + threadIdx.x * 16, 1);
    barrier_init(ring.emptied() + threadIdx.x * 16, kThreads / 32);
    if (SPLITS > 1 && threadIdx.x == 0) {
      barrier_init(ring.received(), 1);
      barrier_arrive_expecting(ring.received(), kHandedBytes);
    }
    fence_shared();
  }
  __syncthreads();
  if (SPLITS > 1) show_barriers_to_pair();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup < 4) compute(a, Tile(a), ring, warpgroup);
  else if (threadIdx.x == kThreads) fetch(a, Tile(a), ring);
}
