// Products of so few tokens that reading the weights is most of the time.
//
// A program walks tiles of up to 64 tokens for each of its GROUPS warpgroups, by WIDTH weight rows.
// It fills its ring with weights before the previous kernel ends. With two SPLITS, a pair of
// programs halves the inputs of one tile, and each finishes half of its tokens.
// NORMED tokens get their gains on the way to the tensor cores, and their scale at the end.
// If ADAPTED, further tiles multiply the same tokens by the shrinkers of all adapters.
// SCALED operands are fp8. Inputs are counted in panels of 128 bytes, whatever their type.

constexpr int kOutputs = GATED ? WIDTH / 2 : WIDTH;
constexpr int kThreads = 128 * GROUPS;  // that compute
constexpr int kPanelBytes = WIDTH * 128;
constexpr int kOwn = WIDTH / 4;  // a thread's sums for one token
constexpr int kPieceSums = WIDTH / 2 / PIECES;  // PIECES instructions share a tile's width
constexpr int kHandedBytes = SPLITS > 1 ? kThreads * (kOwn + 4) * 4 : 0;

struct Arguments {
  TensorMap x, weight, shrinkers;
  u16 *out, *narrow;
  const u16 *gain, *bias;
  const float *token_scales, *factors;
  int tokens, outputs, panels, out_stride, height, stages, narrow_tiles, tile_slots;
  float eps;
};

struct Tiles {
  int height, heights, widths, count, first_step, end_step, index = blockIdx.x / SPLITS;
  int token, output, column;
  bool narrow;  // its weights are shrinkers

  DEVICE Tiles(const Arguments& a) : height(a.height), heights((a.tokens + height - 1) / height) {
    int steps = (a.panels + DEPTH - 1) / DEPTH, split = blockIdx.x % SPLITS;
    widths = (a.outputs + kOutputs - 1) / kOutputs, count = heights * (widths + a.narrow_tiles);
    first_step = steps * split / SPLITS, end_step = steps * (split + 1) / SPLITS;
  }
  DEVICE bool next() {
    if (index >= count) return false;
    narrow = ADAPTED && index / heights >= widths, column = index / heights - narrow * widths;
    token = index % heights * height, output = column * kOutputs;
    index += gridDim.x / SPLITS;
    return true;
  }
};

// Shared memory holds the stages, what the other program hands over, the barriers and the gains.
// A stage has only the tile's real tokens: the rows beyond them are weights, and their sums unused.
struct Ring {
  u32 shared;
  int stages, token_bytes, stage = 0, parity = 0;

  DEVICE int stage_bytes() const { return DEPTH * (token_bytes + kPanelBytes); }
  DEVICE u32 tokens() const { return shared + stage * stage_bytes(); }
  DEVICE u32 weights() const { return tokens() + DEPTH * token_bytes; }
  DEVICE u32 handed() const { return shared + stages * stage_bytes(); }
  DEVICE u32 received() const { return handed() + kHandedBytes; }
  DEVICE u32 filled() const { return received() + 16 + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE u32 gains() const { return received() + 16 + stages * 16; }
  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

DEVICE void fetch_weights(const Arguments& a, const Ring& ring, const Tiles& tile, int step) {
  barrier_wait(ring.emptied(), ring.parity ^ 1);
  barrier_arrive_expecting(ring.filled(), ring.stage_bytes());
  if (tile.narrow) copy_panels(ring.weights(), &a.shrinkers, 0, step * DEPTH, ring.filled(), tile.column * a.tile_slots);
  else copy_panels(ring.weights(), &a.weight, tile.output, step * DEPTH, ring.filled());
}

DEVICE void fetch(const Arguments& a, Ring ring) {
  Tiles tile(a);
  tile.next();
  int early = min(tile.first_step + a.stages, tile.end_step);
  Ring ahead = ring;
  for (int step = tile.first_step; step < early; step++, ahead.advance())
    fetch_weights(a, ahead, tile, step);
  prefetch_map(&a.x);
  wait_for_previous_kernel();
  do {
    for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
      if (step >= early) fetch_weights(a, ring, tile, step);
      copy_panels(ring.tokens(), &a.x, tile.token, step * DEPTH, ring.filled());
    }
    early = 0;
  } while (tile.next());
}

DEVICE void keep_gains(const Arguments& a, const Ring& ring) {
  Tiles tile(a);
  int first = tile.first_step * DEPTH * 8, end = tile.end_step * DEPTH * 8;
  for (int i = first + threadIdx.x; i < end; i += kThreads)
    store_shared(ring.gains() + (i - first) * 16, i < a.panels * 8 ? __ldg((const uint4*)a.gain + i) : uint4{});
  sync_threads<kThreads>(1);
}

using Sums = float[PIECES][128];

template <typename Tokens>
DEVICE void multiply_pieces(Sums& sums, Tokens x, u64 weights, bool add) {
  UNROLL for (int i = 0; i < PIECES; i++) multiply_wide(sums[i], x, weights + i * kPanelBytes / PIECES / 16, add);
}

// Multiplies the next 32 inputs of the warp's tokens by their gains, and then by the weights.
DEVICE void multiply_normed(Sums& sums, float (&squares)[2], u32 (&scaled)[8], u32 tokens,
                            u32 gains, u64 weights, int half, bool add) {
  int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
  u32 raw[8], gain[4];
  UNROLL for (int k = 0; k < 2; k++)
    load_matrices(raw + 4 * k, tokens + row * 128 + (4 * half + 2 * k + lane / 16 ^ row % 8) * 16);
  load_matrices(gain, gains + 64 * half + lane / 8 * 16);
  UNROLL for (int i = 0; i < 8; i++) scaled[i] = multiply_pairs(raw[i], gain[i / 2]);
  pin(scaled);
  products_begin();
  UNROLL for (int k = 0; k < 2; k++) multiply_pieces(sums, scaled + 4 * k, weights + 4 * half + 2 * k, add || k);
  products_commit();
  UNROLL for (int i = 0; i < 8; i++) {
    float2 x = unpack(raw[i]);
    squares[i % 2] += x.x * x.x + x.y * x.y;
  }
}

DEVICE void accumulate(const Tiles& tile, Ring& ring, Sums& sums, float (&squares)[2]) {
  u32 held = 0, gains = ring.gains(), scaled[2][8];
  for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
    // While memory is behind, it matters more to free a stage than to keep the tensor cores fed.
    if (!__all_sync(~0u, barrier_test(ring.filled(), ring.parity))) {
      products_wait<0>();
      if (held) barrier_arrive_for_warp(held);
      held = 0;
      barrier_wait(ring.filled(), ring.parity);
    }
    UNROLL for (int panel = 0; panel < DEPTH; panel++, gains += 128) {
      u32 tokens = ring.tokens() + panel * ring.token_bytes;
      u64 weights = describe(ring.weights() + panel * kPanelBytes, 16);
      bool add = panel > 0 || step > tile.first_step;
#if NORMED
      UNROLL for (int half = 0; half < 2; half++) {
        multiply_normed(sums, squares, scaled[half], tokens, gains, weights, half, add || half);
        products_wait<1>();
        if (panel + half == 0 && held) barrier_arrive_for_warp(held);
      }
#else
      u64 x = describe(tokens + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 128, 16);
      products_begin();
      UNROLL for (int k = 0; k < 4; k++) multiply_pieces(sums, x + 2 * k, weights + 2 * k, add || k);
      products_commit();
      if (panel == 0) {
        products_wait<1>();
        if (held) barrier_arrive_for_warp(held);
      }
#endif
    }
    held = ring.emptied();
  }
  products_wait<0>();
  UNROLL for (int i = 0; i < PIECES; i++) pin(sums[i]);
  barrier_arrive_for_warp(held);
}

// One token's share of a thread. Its sums are of columns 8j + 2 (lane % 4) and the next.
struct Token {
  int index;
  bool real;
  float sums[kOwn], squares, scale = 1;
  uint2 residual[kOutputs / 16];

  // Lanes trade pairs of columns, so that each has four in a row and a token's 32 bytes go together.
  DEVICE static int column(int sixteen) { return 16 * sixteen + threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4; }
  DEVICE uint2* target(const Arguments& a, const Tiles& tile, int sixteen) const {
    u16* row = tile.narrow ? a.narrow + index * a.narrow_tiles * WIDTH : a.out + u64(index) * a.out_stride;
    return (uint2*)(row + tile.output + column(sixteen));
  }
  DEVICE bool has(const Arguments& a, const Tiles& tile, int sixteen) const {
    return real && (tile.narrow || tile.output + column(sixteen) < a.outputs);
  }

  DEVICE void begin(const Arguments& a, const Tiles& tile, int side) {
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * side;
    index = tile.token + row, real = row < a.height && index < a.tokens;
    if (SCALED && real) scale = __ldcg(a.token_scales + index);
    UNROLL for (int i = 0; ADD && i < kOutputs / 16; i++)
      residual[i] = has(a, tile, i) && !tile.narrow ? __ldcg(target(a, tile, i)) : uint2{};
  }

  DEVICE void take(const Sums& all, const float (&both)[2], bool side) {
    UNROLL for (int i = 0; i < kOwn; i++) {
      const float* upper = all[2 * i / kPieceSums] + (i / 2 * 4 + i % 2) % kPieceSums;
      sums[i] = side ? upper[2] : upper[0];
    }
    squares = side ? both[1] : both[0];
  }

  DEVICE void hand_over(const Ring& ring) const {
    u32 slot = ring.handed() + threadIdx.x * 16;
    UNROLL for (int i = 0; i < kOwn; i += 4, slot += kThreads * 16)
      send_to_other(slot, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}, ring.received());
    if (NORMED) send_to_other(slot, {squares, 0, 0, 0}, ring.received());
  }

  DEVICE void add_handed(const Ring& ring) {
    barrier_wait(ring.received(), 0);
    u32 slot = ring.handed() + threadIdx.x * 16;
    UNROLL for (int i = 0; i < kOwn; i += 4, slot += kThreads * 16) {
      float4 other = load_shared(slot);
      sums[i] += other.x, sums[i + 1] += other.y, sums[i + 2] += other.z, sums[i + 3] += other.w;
    }
    if (NORMED) squares += load_shared(slot).x;
  }

  DEVICE void settle_scale(const Arguments& a) {
    squares += __shfl_xor_sync(~0u, squares, 1);
    squares += __shfl_xor_sync(~0u, squares, 2);
    scale = rsqrtf(squares / (a.panels * 64) + a.eps);
  }

  DEVICE float2 product(const Arguments& a, const Tiles& tile, int i) const {
    int row = weight_row(a, tile.output + threadIdx.x % 4 * 2, i * 4);
    float2 factors = SCALED ? __ldg((const float2*)(a.factors + row)) : float2{1, 1};
    float2 bias = BIASED && !tile.narrow ? unpack(__ldg((const u32*)(a.bias + row))) : float2{-0.f, -0.f};
    return {sums[i] * (factors.x * scale) + bias.x, sums[i + 1] * (factors.y * scale) + bias.y};
  }

  DEVICE void write(const Arguments& a, const Tiles& tile, int sixteen) const {
    float2 y[2];
    UNROLL for (int j = 0; j < 2; j++) {
      y[j] = product(a, tile, 4 * sixteen + 2 * j);
      if (!GATED) continue;
      float2 values = product(a, tile, 4 * sixteen + 2 * j + kOwn / 2);
      y[j] = {gated(y[j].x, values.x), gated(y[j].y, values.y)};
    }
    bool odd = threadIdx.x % 2;
    float2 traded = odd ? y[0] : y[1];
    traded = {__shfl_xor_sync(~0u, traded.x, 1), __shfl_xor_sync(~0u, traded.y, 1)};
    auto added = [](float2 y, u32 pair) {
      return ADD ? pack(y.x + unpack(pair).x, y.y + unpack(pair).y) : pack(y.x, y.y);
    };
    uint2 four = {added(odd ? traded : y[0], residual[sixteen].x), added(odd ? y[1] : traded, residual[sixteen].y)};
    if (has(a, tile, sixteen)) *target(a, tile, sixteen) = four;
  }

  // Of a tile's `row`, or of an even one that exists.
  DEVICE static int weight_row(const Arguments& a, int output, int row) {
    return min(output + row % kOutputs, a.outputs - 2) + row / kOutputs * a.outputs;
  }
};

DEVICE void compute(const Arguments& a, Ring ring) {
  if (NORMED) keep_gains(a, ring);
  if (SPLITS > 1) await_pair();
  for (Tiles tile(a); tile.next();) {
    if (threadIdx.x < WIDTH / 8) {
      int row = Token::weight_row(a, tile.output, threadIdx.x * 8);
      if (SCALED) prefetch_near(a.factors + row);
      if (BIASED) prefetch_near(a.bias + row);
    }
    wait_for_previous_kernel();
    Token tokens[2];
    bool side = SPLITS > 1 && blockIdx.x % 2;
    UNROLL for (int i = 0; i < 2 / SPLITS; i++) tokens[i].begin(a, tile, side + i);
    Sums sums;
    float squares[2] = {};
    accumulate(tile, ring, sums, squares);
    tokens[0].take(sums, squares, side), tokens[1].take(sums, squares, !side);
    if (SPLITS > 1) tokens[1].hand_over(ring), tokens[0].add_handed(ring);
    UNROLL for (int i = 0; NORMED && i < 2 / SPLITS; i++) tokens[i].settle_scale(a);
    UNROLL for (int sixteen = 0; sixteen < kOutputs / 16; sixteen++)
      UNROLL for (int i = 0; i < 2 / SPLITS; i++) tokens[i].write(a, tile, sixteen);
  }
}

// Three warpgroups need the registers that a fourth gives up. Otherwise one warp fetches.
extern "C" __global__ void
#if SPLITS > 1
    __cluster_dims__(2, 1, 1)
#endif
    __launch_bounds__(kThreads + (GROUPS == 3 ? 128 : 32), 1)
    streamed_product(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Ring ring{u32(__cvta_generic_to_shared(memory)), a.stages, a.height * 128};
  let_next_kernel_start();
  if (threadIdx.x < a.stages) {
    barrier_init(ring.filled() + threadIdx.x * 16, 1);
    barrier_init(ring.emptied() + threadIdx.x * 16, 4 * GROUPS);
    if (SPLITS > 1 && threadIdx.x == 0) {
      barrier_init(ring.received(), 1);
      barrier_arrive_expecting(ring.received(), kThreads * (kOwn + 4 * NORMED) * 4);
    }
    fence_shared();
  }
  __syncthreads();
  if (SPLITS > 1) show_barriers_to_pair();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == GROUPS) {
    if (GROUPS == 3) give_up_registers<32>();
    if (threadIdx.x == kThreads) fetch(a, ring);
  } else {
    if (GROUPS == 3) take_registers<160>();
    compute(a, ring);
  }
}
