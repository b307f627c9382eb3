// out[pair] = x[pair / slots] times the weights of that pair's expert; if GATED, with the SiLU.
//
// A program stays on its multiprocessor and walks tiles of one block of an expert's pairs by 256
// weight rows. One warpgroup gathers the pairs' rows while two multiply. See experts/groups.py.

constexpr int kHeight = 128, kWidth = 256, kOutputs = GATED ? kWidth / 2 : kWidth, kStages = 4;
constexpr int kTokenBytes = kHeight * 128, kStageBytes = kTokenBytes + kWidth * 128;
constexpr int kOutgoingRowBytes = 256 + 16;  // so that eight rows fall in different banks
constexpr int kBand = 8;                     // blocks that share a large expert in L2

struct Arguments {
  TensorMap weight;
  const u16* x;
  u16* out;
  const int *members, *counts;
  int experts, room, slots, expert_rows, outputs, inputs, x_stride;
};

struct Tiles {
  int index = blockIdx.x, expert = 0, first_block = 0, output;
  const int* pairs;

  DEVICE bool next(const Arguments& a) {
    for (int widths = a.outputs / kOutputs;; index += gridDim.x) {
      int band = index / (kBand * widths) * kBand, block = band + index % kBand;
      while (block < first_block) first_block -= a.counts[--expert];
      while (expert < a.experts && block >= first_block + a.counts[expert]) first_block += a.counts[expert++];
      if (expert == a.experts && band >= first_block) return false;
      if (expert == a.experts) continue;
      pairs = a.members + expert * a.room + (block - first_block) * kHeight;
      output = index / kBand % widths * kOutputs;
      index += gridDim.x;
      return true;
    }
  }
};

using Ring = ProductRing<kStages, kStageBytes, kHeight * kOutgoingRowBytes>;

DEVICE void fetch(const Arguments& a, Ring ring) {
  int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  for (Tiles tile; tile.next(a);) {
    int sources[8];  // in chunks of 16 bytes; negative for padding
    UNROLL for (int i = 0; i < 8; i++) {
      int pair = tile.pairs[row + 16 * i];
      sources[i] = pair < 0 ? -1 : pair / a.slots * (a.x_stride / 8) + chunk;
    }
    for (int panel = 0; panel < a.inputs / 64; panel++, ring.advance()) {
      barrier_wait(ring.emptied(), ring.parity ^ 1);
      if (threadIdx.x == 0) {
        barrier_arrive_expecting(ring.filled(), kWidth * 128);
        copy_panels(ring.boxes() + kTokenBytes, &a.weight, tile.expert * a.expert_rows + tile.output, panel, ring.filled());
      }
      u32 target = ring.boxes() + row * 128 + (chunk ^ row % 8) * 16;
      const uint4* x = (const uint4*)a.x + panel * 8;
      UNROLL for (int i = 0; i < 8; i++) copy_chunk(target + i * 16 * 128, x + max(sources[i], 0), sources[i] < 0 ? 0 : 16);
      barrier_arrive_after_chunks(ring.filled());
    }
  }
  chunks_wait();
}

// A warp's 16 rows leave 128 outputs at a time. Lanes 0 to 15 each send one, that of their `pair`.
DEVICE void write(const Arguments& a, const float (&sums)[128], u32 rows, int pair, int output) {
  int lane = threadIdx.x % 32;
  UNROLL for (int part = 0; part < kOutputs / 128; part++) {
    const float* y = sums + 64 * part;
    stores_wait_until_read();
    __syncwarp();
    UNROLL for (int i = 0; i < 64; i += 2) {
      u32 two = GATED ? pack(gated(y[i], y[i + 64]), gated(y[i + 1], y[i + 65])) : pack(y[i], y[i + 1]);
      store_shared(rows + (lane / 4 + i % 4 * 4) * kOutgoingRowBytes + i / 4 * 16 + lane % 4 * 4, two);
    }
    fence_shared();
    __syncwarp();
    if (lane < 16 && pair >= 0)
      store_bytes(a.out + u64(pair) * a.outputs + output + 128 * part, rows + lane * kOutgoingRowBytes, 256);
    stores_commit();
  }
}

DEVICE void compute(const Arguments& a, Ring ring, int warpgroup) {
  int first_row = (threadIdx.x - 128) / 32 * 16;
  float sums[128];
  for (Tiles tile; tile.next(a);) {
    int pair = tile.pairs[first_row + threadIdx.x % 16];
    if (warpgroup == 1 && __all_sync(~0u, tile.pairs[64] < 0)) {
      for (int input = 0; input < a.inputs; input += 64, ring.advance()) {
        barrier_wait(ring.filled(), ring.parity);
        barrier_arrive_for_warp(ring.emptied());
      }
      continue;
    }
    u32 previous = 0;
    for (int input = 0; input < a.inputs; input += 64, ring.advance()) {
      u64 x = describe(ring.boxes() + warpgroup * kTokenBytes / 2, 16);
      u64 weights = describe(ring.boxes() + kTokenBytes, 16);
      barrier_wait(ring.filled(), ring.parity);
      fence_shared();  // the rows came as ordinary stores
      products_begin();
      UNROLL for (int k = 0; k < 4; k++) multiply_wide(sums, x + 2 * k, weights + 2 * k, input + k > 0);
      products_commit();
      products_wait<1>();
      if (input > 0) barrier_arrive_for_warp(previous);
      previous = ring.emptied();
    }
    products_wait<0>();
    pin(sums);
    barrier_arrive_for_warp(previous);
    write(a, sums, ring.outgoing() + first_row * kOutgoingRowBytes, pair, tile.output);
  }
  stores_wait_until_written();
}

extern "C" __global__ void __launch_bounds__(384, 1) grouped_product(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Ring ring{u32(__cvta_generic_to_shared(memory))};
  let_next_kernel_start();
  if (threadIdx.x < kStages) {
    barrier_init(ring.filled() + threadIdx.x * 16, 128 + 1);
    barrier_init(ring.emptied() + threadIdx.x * 16, 8);
    fence_shared();
  }
  __syncthreads();
  wait_for_previous_kernel();
  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    give_up_registers<56>();
    fetch(a, ring);
  } else {
    take_registers<224>();
    compute(a, ring, warpgroup - 1);
  }
}
