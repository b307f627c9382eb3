// One token times int4 weights. Scalar arithmetic cannot keep up with memory at four bits, so the
// tensor cores multiply, and a code becomes a number by being put under an exponent.
//
// A program takes 16 weight rows, and a warp takes slices of 512 inputs, 16 in each lane. The eight
// columns of its products are the slice's eight half blocks, each of which meets its own weights in
// one column: so lanes never exchange inputs, and block t's sums end in the lanes with lane % 4 == t.

constexpr int kBlocks = (INPUTS + 127) / 128, kRowBytes = kBlocks * 64;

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
DEVICE float scale_of(float value) { return value; }
DEVICE float scale_of(u16 bits) {
  float value;
  asm("cvt.f32." SCALE_ELEMENT " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// d += a b for a warp: 16 x 16 times 16 x 8.
DEVICE void multiply(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b[0]), "r"(b[1]));
}

// BASE plus each of two codes that lie 16 bits apart.
DEVICE u32 numbers(u32 word) {
  u32 pair;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(word), "n"(BASE_BITS * 0x10001));
  return pair;
}

// Gates are a tile's upper eight rows, and their values the lower.
DEVICE int weight_row(const Arguments& a, int row) {
  if (GATED) return min(blockIdx.x * 8 + row % 8, a.outputs - 1) + row / 8 * a.outputs;
  return min(blockIdx.x * 16 + row, a.outputs - 1);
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

// A lane's share of a slice of weights, in two rows. Loads of read-only data (`.nc`) would be moved
// below the wait for the previous kernel.
struct Slice {
  u32 words[2][4][4] = {};
  float scales[2] = {1, 1}, offsets[2] = {};

  DEVICE Slice(const Arguments& a, int step) {
    int lane = threadIdx.x % 32, first = (step * WARPS + threadIdx.x / 32) * 4;
    UNROLL for (int half = 0; half < 2; half++) {
      u64 row = weight_row(a, lane / 4 + 8 * half);
      UNROLL for (int block = 0; block < 4; block++) {
        u32* w = words[half][block];
        if (kBlocks % (4 * WARPS) == 0 || first + block < kBlocks)
          asm volatile("ld.global.cs.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                       : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                       : "l"(a.cells + row * kRowBytes + (first + block) * 64 + lane % 4 * 16)
                       : "memory");
      }
#if GROUP
      u64 group = row * ((kBlocks * 128 + GROUP - 1) / GROUP) + min(first + lane % 4, kBlocks - 1) * 128 / GROUP;
      scales[half] = scale_of(__ldca(a.scales + group));
      if (OFFSETS) offsets[half] = __ldca(a.offsets + group);
#endif
    }
  }

  // `x` holds each four inputs in the order 0, 2, 1, 3.
  DEVICE void add_products(const u32 (&x)[8], float (&sums)[2]) const {
    constexpr u32 kOnes = ONE_BITS * 0x10001;
    float totals[4] = {}, own[2];
    UNROLL for (int j = 0; j < 4; j++) multiply(totals, kOnes, kOnes, kOnes, kOnes, x + 2 * j);
    UNROLL for (int block = 0; block < 4; block++) {
      float d[2][4] = {};
      UNROLL for (int i = 0; i < 8; i++) {
        u32 upper = words[0][block][i / 2] >> i % 2 * 4, lower = words[1][block][i / 2] >> i % 2 * 4;
        multiply(d[i % 2], numbers(upper), numbers(lower), numbers(upper >> 8), numbers(lower >> 8), x + i / 2 * 2);
      }
      if (block == 0 || threadIdx.x % 4 == block) own[0] = d[0][0] + d[1][1], own[1] = d[0][2] + d[1][3];
    }
    float total = totals[0] + totals[1];
    UNROLL for (int half = 0; half < 2; half++)
      sums[half] += scales[half] * (own[half] - (BASE + 8) * total) + offsets[half] * total;
  }
};

DEVICE float inverse_rms(const Arguments& a, Lane x) {
  __shared__ float shares[WARPS];
  float squares = 0;
  UNROLL for (int step = 0; step < STEPS; step++) {
    if (step > 0) x = Lane(a.x, step);
    UNROLL for (int i = 0; i < 16; i++) squares += x[i] * x[i];
  }
  UNROLL for (int apart = 16; apart; apart /= 2) squares += __shfl_xor_sync(~0u, squares, apart);
  shares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) squares += shares[warp];
  return rsqrtf(squares / INPUTS + a.eps);
}

// What the first warp makes of a row's sum.
struct Ending {
  static constexpr int kOutputs = GATED ? 8 : 16;
  float factor = 0;
  u16 bias = 0, residual = 0;

  DEVICE void load(const Arguments& a) {
    factor = a.factors[weight_row(a, threadIdx.x % 16)];
    if (BIASED) bias = a.bias[weight_row(a, threadIdx.x % 16)];
    if (ADD) residual = a.out[weight_row(a, threadIdx.x % kOutputs)];
  }

  DEVICE void write(const Arguments& a, float (&sums)[2]) const {
    __shared__ float shares[WARPS][16];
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
    int output = blockIdx.x * kOutputs + threadIdx.x;
    if (threadIdx.x < kOutputs && output < a.outputs) a.out[output] = pack(y + widen(residual), 0);
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT_WARPS / WARPS)
    nibble_product(const Arguments a) {
  let_next_kernel_start();
  Slice slice(a, 0);
  u64 row = weight_row(a, threadIdx.x % 16);
  prefetch_near(a.factors + row);
  if (STEPS > 1 && threadIdx.x < 16)
    prefetch(a.cells + row * kRowBytes + WARPS * 256, kRowBytes - WARPS * 256);
  Lane gain = NORMED ? Lane(a.gain, 0) : Lane();
  wait_for_previous_kernel();

  Lane x(a.x, 0);
  Ending ending;
  float scale = NORMED ? inverse_rms(a, x) : 1, sums[2] = {};
  UNROLL for (int next = 1; next <= STEPS; next++) {
    auto normed = [&](int i) { return x[i] * scale * (gain[i] + a.gain_offset); };
    u32 pairs[8];
    UNROLL for (int i = 0; i < 8; i++) {
      int first = i / 2 * 4 + i % 2;
      pairs[i] = NORMED ? pack(normed(first), normed(first + 2))
                        : __byte_perm(x.words[i & ~1], x.words[i | 1], i % 2 ? 0x7632 : 0x5410);
    }
    Slice current = slice;
    if (next < STEPS) slice = Slice(a, next), x = Lane(a.x, next);
    if (next < STEPS && NORMED) gain = Lane(a.gain, next);
    if (next == STEPS) ending.load(a);
    current.add_products(pairs, sums);
  }
  ending.write(a, sums);
}
