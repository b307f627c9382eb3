// out = silu(x gates') * (x values') for many tokens. cuBLAS would write both products to memory.
//
// A program stays on its multiprocessor and walks tiles of 128 tokens by WIDTH weight rows. Programs
// work in pairs on 256 tokens: one fetches the gates' weights for both, and the other the values'.
// SCALED operands are fp8. Inputs are counted in 16-bit words, whatever their type.

constexpr int kHeight = 128;
constexpr int kOutputs = WIDTH / 2;
constexpr int kTokenBytes = kHeight * 128, kHalfBytes = kOutputs * 128;
constexpr int kStageBytes = kTokenBytes + 2 * kHalfBytes;
constexpr int kOutgoingBytes = 64 * kOutputs * 2;  // for each warpgroup
constexpr int kComputeWarps = 8;
constexpr int kBand = 8;  // pairs of token tiles that stay in L2 while the weights go by

struct Arguments {
  TensorMap x, weight, out;
  const float *token_scales, *factors;
  int tokens, outputs, inputs;
};

struct Tiles {
  int heights, widths, index = blockIdx.x / 2, token, output;

  DEVICE Tiles(const Arguments& a)
      : heights((a.tokens + 2 * kHeight - 1) / (2 * kHeight)), widths((a.outputs + kOutputs - 1) / kOutputs) {}
  DEVICE bool next() {
    if (index >= heights * widths) return false;
    int band = index / (kBand * widths) * kBand, within = index % (kBand * widths);
    int height = min(heights - band, kBand);
    token = (2 * (band + within % height) + blockIdx.x % 2) * kHeight;
    output = within / height * kOutputs;
    index += gridDim.x / 2;
    return true;
  }
};

using Ring = ProductRing<STAGES, kStageBytes, 2 * kOutgoingBytes>;

DEVICE void fetch_weights(const Arguments& a, const Ring& ring, int output, int input) {
  int side = blockIdx.x % 2;
  barrier_wait(ring.emptied(), ring.parity ^ 1);
  barrier_arrive_expecting(ring.filled(), kStageBytes);
  copy_box_to_pair(ring.boxes() + kTokenBytes + side * kHalfBytes, &a.weight, input,
                   output + side * a.outputs, ring.filled());
}

DEVICE void fetch(const Arguments& a, Ring ring) {
  int early = 0;  // stages whose weights are asked for before the previous kernel ends
  if (Tiles tile(a); tile.next())
    for (Ring ahead = ring; early < STAGES && early * 64 < a.inputs; early++, ahead.advance())
      fetch_weights(a, ahead, tile.output, early * 64);
  wait_for_previous_kernel();
  for (Tiles tile(a); tile.next(); early = 0) {
    for (int input = 0; input < a.inputs; input += 64, ring.advance()) {
      if (input >= early * 64) fetch_weights(a, ring, tile.output, input);
      copy_box(ring.boxes(), &a.x, input, tile.token, ring.filled());
    }
  }
  // The other program must not arrive at the barriers of one that has ended.
  for (int stage = 0; stage < STAGES; stage++, ring.advance())
    barrier_wait(ring.emptied(), ring.parity ^ 1);
}

DEVICE void release(u32 emptied) {
  if (threadIdx.x % 32 < 2) barrier_arrive_in_pair(emptied, threadIdx.x % 32);
}

// The factors of a tile's weight row and of the next.
DEVICE const float2* factors_of(const Arguments& a, int output, int row) {
  int own = min(output + row % kOutputs, a.outputs - 2);
  return (const float2*)(a.factors + own + row / kOutputs * a.outputs);
}

DEVICE void scale(const Arguments& a, float (&sums)[128], int token, int output) {
  float scales[2];
  UNROLL for (int half = 0; half < 2; half++)
    scales[half] = __ldcg(a.token_scales + min(token + 8 * half, a.tokens - 1));
  UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
    float2 factors = __ldg(factors_of(a, output + threadIdx.x % 4 * 2, i / 4 * 8));
    sums[i] *= factors.x * scales[i / 2 % 2], sums[i + 1] *= factors.y * scales[i / 2 % 2];
  }
}

// A warpgroup's 64 tokens leave as swizzled panels of PANEL outputs.
DEVICE void write(const Arguments& a, float (&sums)[128], u32 panels, int warpgroup, int token,
                  int output) {
  constexpr int kChunks = PANEL / 8, kPanelBytes = 64 * PANEL * 2;
  bool leader = threadIdx.x % 128 == 0;
  int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  if (SCALED) scale(a, sums, token + row, output);
  if (leader) stores_wait_until_read();
  sync_threads<128>(1 + warpgroup);
  UNROLL for (int i = 0; i < kOutputs / 2; i += 2) {
    int chunk = i / 4, own = row + i % 4 * 4, turn = row * kChunks / 8;
    u32 target = panels + chunk / kChunks * kPanelBytes + own * PANEL * 2 + (chunk ^ turn) % kChunks * 16;
    const float* values = sums + kOutputs / 2;
    store_shared(target + threadIdx.x % 4 * 4, pack(gated(sums[i], values[i]), gated(sums[i + 1], values[i + 1])));
  }
  fence_shared();
  sync_threads<128>(1 + warpgroup);
  if (leader) {
    UNROLL for (int panel = 0; panel < kOutputs / PANEL; panel++)
      store_box(&a.out, output + panel * PANEL, token, panels + panel * kPanelBytes);
    stores_commit();
  }
}

DEVICE void compute(const Arguments& a, Ring ring, int warpgroup) {
  float sums[128];
  for (Tiles tile(a); tile.next();) {
    if (SCALED && threadIdx.x % 128 < WIDTH / 8)
      prefetch_near(factors_of(a, tile.output, threadIdx.x % 128 * 8));
    u32 previous = 0;
    for (int input = 0; input < a.inputs; input += 64, ring.advance()) {
      u64 x = describe(ring.boxes() + warpgroup * kTokenBytes / 2, 16);
      u64 weights = describe(ring.boxes() + kTokenBytes, 16);
      barrier_wait(ring.filled(), ring.parity);
      products_begin();
      UNROLL for (int k = 0; k < 4; k++) multiply_wide(sums, x + 2 * k, weights + 2 * k, input + k > 0);
      products_commit();
      products_wait<1>();
      if (input > 0) release(previous);
      previous = ring.emptied();
    }
    products_wait<0>();
    pin(sums);
    release(previous);
    write(a, sums, ring.outgoing() + warpgroup * kOutgoingBytes, warpgroup,
          tile.token + 64 * warpgroup, tile.output);
  }
  stores_wait_until_written();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    gated_product(const __grid_constant__ Arguments a) {
  extern __shared__ char memory[];
  Ring ring{(u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u};
  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    barrier_init(ring.filled() + threadIdx.x * 16, 1);
    barrier_init(ring.emptied() + threadIdx.x * 16, 2 * kComputeWarps);
    fence_shared();
  }
  show_barriers_to_pair();
  await_pair();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    give_up_registers<40>();
    if (threadIdx.x == 0) fetch(a, ring);
  } else {
    take_registers<232>();
    compute(a, ring, warpgroup - 1);
  }
}
