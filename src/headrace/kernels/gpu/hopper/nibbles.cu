// One token times int4 weights. Scalar arithmetic cannot keep up with memory at four bits, so the
// tensor cores multiply, and a code becomes a number by being put under an exponent.
//
// A program walks tiles of 16 weight rows, in which a warp takes slices of 512 inputs, 16 in each lane.
// The eight columns of its products are the slice's eight half blocks, each of which meets its own
// weights in one column: so lanes never exchange inputs, and block t's sums end in the lanes with
// lane % 4 == t. Weights wait in shared memory, and leave room there for the next kernel's
// first ones.

constexpr int kBlocks = (INPUTS + 127) / 128, kRowBytes = kBlocks * 64;
constexpr int kThreads = 32 * WARPS, kTileOutputs = GATED ? 8 : 16;

struct Arguments {
  const u16 *x, *gain, *bias;
  const char* cells;
  const Scale* scales;
  const float *offsets, *factors;
  u16* out;
  int outputs;
  float eps, gain_offset;
};

DEVICE float widen(u16 bits) {
  float value;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE float scale_in(u32 word, int index) {
  return sizeof(Scale) == 4 ? __uint_as_float(word) : scale_value(u16(word >> index % 2 * 16));
}

// Copies to shared memory, of which a thread awaits its own.
DEVICE void copy(uint4* target, const void* source, int bytes) {
  copy_chunk(__cvta_generic_to_shared(target), source, bytes);
}
DEVICE void copy(u32* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               ::"r"(u32(__cvta_generic_to_shared(target))), "l"(u64(source) & ~3ull) : "memory");
}
DEVICE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void copies_wait_for_oldest() { asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory"); }

// Gates are a tile's upper eight rows, and their values the lower.
DEVICE int weight_row(const Arguments& a, int tile, int row) {
  return min(tile * kTileOutputs + row % kTileOutputs, a.outputs - 1) + row / kTileOutputs * a.outputs;
}

DEVICE int first_input(int step) { return (step * WARPS * 32 + threadIdx.x) * 16; }

// A lane's 16 values of a vector.
struct Lane {
  u32 words[8] = {};

  DEVICE Lane() {}
  DEVICE Lane(const u16* vector, int step) {
    UNROLL for (int i = 0; i < 2; i++)
      if (first_input(step) + 8 * i < INPUTS)
        ((uint4*)words)[i] = __ldca((const uint4*)(vector + first_input(step)) + i);
  }
  DEVICE float operator[](int i) const { return widen(words[i / 2] >> i % 2 * 16); }
};

// A lane's inputs of one slice, each four in the order 0, 2, 1, 3; and the sum of block lane % 4's.
struct Inputs {
  u32 pairs[8];
  float total;

  DEVICE void take(const Arguments& a, const Lane& x, const Lane& gain, float scale) {
    auto normed = [&](int i) { return x[i] * scale * (gain[i] + a.gain_offset); };
    UNROLL for (int i = 0; i < 8; i++) {
      int first = i / 2 * 4 + i % 2;
      pairs[i] = NORMED ? pack(normed(first), normed(first + 2))
                        : __byte_perm(x.words[i & ~1], x.words[i | 1], i % 2 ? 0x7632 : 0x5410);
    }
    constexpr u32 kOnes = ONE_BITS * 0x10001;
    float totals[4] = {};
    UNROLL for (int j = 0; j < 4; j++) multiply_in_warp(totals, kOnes, kOnes, kOnes, kOnes, pairs + 2 * j);
    total = totals[0] + totals[1];
  }
};

DEVICE int first_block(int step) { return (step * WARPS + threadIdx.x / 32) * 4; }

DEVICE int own_group(const Arguments& a, int tile, int step, int half) {
  constexpr int kGroup = GROUP ? GROUP : 1;
  int block = min(first_block(step) + threadIdx.x % 4, kBlocks - 1);
  int row = weight_row(a, tile, threadIdx.x % 32 / 4 + 8 * half);
  return row * ((kBlocks * 128 + kGroup - 1) / kGroup) + block * 128 / kGroup;
}

// Each thread's share of a slice of weights: 16 bytes of each block in two rows, and one block's scales.
struct Stage {
  uint4 codes[2][4][kThreads];
  u32 scales[2][kThreads], offsets[2][kThreads];

  DEVICE void fetch(const Arguments& a, int tile, int step) {
    UNROLL for (int half = 0; half < 2; half++) {
      const char* row = a.cells + u64(weight_row(a, tile, threadIdx.x % 32 / 4 + 8 * half)) * kRowBytes;
      UNROLL for (int i = 0; i < 4; i++) {
        int block = first_block(step) + i;
        bool real = kBlocks % (4 * WARPS) == 0 || block < kBlocks;
        copy(codes[half][i] + threadIdx.x, row + real * block * 64 + threadIdx.x % 4 * 16, real * 16);
      }
      if (GROUP) copy(scales[half] + threadIdx.x, a.scales + own_group(a, tile, step, half));
      if (OFFSETS) copy(offsets[half] + threadIdx.x, a.offsets + own_group(a, tile, step, half));
    }
  }

  DEVICE void add_products(const Arguments& a, int tile, int step, const Inputs& x, float (&sums)[2]) const {
    float own[2];
    UNROLL for (int block = 0; block < 4; block++) {
      uint4 rows[2] = {codes[0][block][threadIdx.x], codes[1][block][threadIdx.x]};
      float d[2][4] = {};
      UNROLL for (int i = 0; i < 8; i++) {
        u32 upper = (&rows[0].x)[i / 2] >> i % 2 * 4, lower = (&rows[1].x)[i / 2] >> i % 2 * 4;
        multiply_in_warp(d[i % 2], numbers(upper), numbers(lower), numbers(upper >> 8), numbers(lower >> 8), x.pairs + i / 2 * 2);
      }
      if (block == 0 || threadIdx.x % 4 == block) own[0] = d[0][0] + d[1][1], own[1] = d[0][2] + d[1][3];
    }
    UNROLL for (int half = 0; half < 2; half++) {
      float scale = GROUP ? scale_in(scales[half][threadIdx.x], own_group(a, tile, step, half)) : 1;
      float offset = OFFSETS ? __uint_as_float(offsets[half][threadIdx.x]) : 0;
      sums[half] += scale * (own[half] - (BASE + 8) * x.total) + offset * x.total;
    }
  }
};

struct Shared {
  Stage stages[STAGES];
  float shares[2][WARPS][16], squares[WARPS];
};

DEVICE float inverse_rms(const Arguments& a, const Lane (&x)[STEPS], float (&shares)[WARPS]) {
  float squares = 0;
  UNROLL for (int i = 0; i < 16 * STEPS; i++) squares += x[i / 16][i % 16] * x[i / 16][i % 16];
  UNROLL for (int apart = 16; apart; apart /= 2) squares += __shfl_xor_sync(~0u, squares, apart);
  shares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) squares += shares[warp];
  return rsqrtf(squares / INPUTS + a.eps);
}

// What the first warp makes of a tile's sums. It is loaded before they are ready.
struct Ending {
  float factor;
  u16 bias = 0, residual = 0;

  DEVICE Ending(const Arguments& a, int tile) : factor(a.factors[weight_row(a, tile, threadIdx.x % 16)]) {
    if (BIASED) bias = a.bias[weight_row(a, tile, threadIdx.x % 16)];
    if (ADD) residual = a.out[weight_row(a, tile, threadIdx.x % kTileOutputs)];
  }

  DEVICE void write(const Arguments& a, int tile, float (&sums)[2], float (&shares)[WARPS][16]) const {
    UNROLL for (int half = 0; half < 2; half++) {
      sums[half] += __shfl_xor_sync(~0u, sums[half], 1);
      sums[half] += __shfl_xor_sync(~0u, sums[half], 2);
      shares[threadIdx.x / 32][threadIdx.x % 32 / 4 + 8 * half] = sums[half];
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;
    float y = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) y += shares[warp][threadIdx.x % 16];
    y = y * factor + widen(bias);
    if (GATED) y = gated(y, __shfl_xor_sync(~0u, y, 8));
    int output = tile * kTileOutputs + threadIdx.x;
    if (threadIdx.x < kTileOutputs && output < a.outputs) a.out[output] = pack(y + widen(residual), 0);
  }
};

// Two kernels fit in the registers of a multiprocessor, if one of them has a single step.
extern "C" __global__ void __maxnreg__(STEPS > 1 ? 160 : 96) nibble_product(const Arguments a) {
  extern __shared__ uint4 memory[];
  Shared& shared = *(Shared*)memory;
  auto exists = [&](int tile) { return tile * kTileOutputs < a.outputs; };
  auto fetch = [&](int number) {
    int tile = blockIdx.x + number / STEPS * gridDim.x;
    if (exists(tile)) {
      shared.stages[number % STAGES].fetch(a, tile, number % STEPS);
      if (threadIdx.x < 16) prefetch_near(a.factors + weight_row(a, tile, threadIdx.x));
    }
    copies_commit();
  };
  let_next_kernel_start();
  UNROLL for (int number = 0; number < STAGES; number++) fetch(number);
  Lane gains[STEPS], raw[STEPS];
  if (NORMED) UNROLL for (int step = 0; step < STEPS; step++) gains[step] = Lane(a.gain, step);
  wait_for_previous_kernel();

  Inputs x[STEPS];
  UNROLL for (int step = 0; step < STEPS; step++) raw[step] = Lane(a.x, step);
  float scale = NORMED ? inverse_rms(a, raw, shared.squares) : 1;
  UNROLL for (int step = 0; step < STEPS; step++) x[step].take(a, raw[step], gains[step], scale);

  for (int tile = blockIdx.x, turn = 0; exists(tile); tile += gridDim.x, turn++) {
    Ending ending(a, tile);
    float sums[2] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
      int number = turn * STEPS + step;
      copies_wait_for_oldest();
      shared.stages[number % STAGES].add_products(a, tile, step, x[step], sums);
      fetch(number + STAGES);
    }
    ending.write(a, tile, sums, shared.shares[turn % 2]);
  }
}
