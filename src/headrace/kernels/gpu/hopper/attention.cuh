// What the kernels for wide and for narrow items share. Scores are in base 2.

constexpr int kBoxKeys = 16;
constexpr int kPanels = DIM / 64;
constexpr int kQueryHeads = GROUP * KV_HEADS;
constexpr float kFloor = -1e30f;
constexpr float kLn2 = 0.6931471805599453f;

struct Arguments {
  TensorMap slot_map;
  const u16 *queries, *slots;
  const int *table, *work, *places, *visible;
  const u64* ancestors;
  u16* out;
  float *lse, *parts, *part_lse;
  int query_stride, row_pages, page_size, slot_count;
  float scale;
  int tokens;
  int* arrivals;
};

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
