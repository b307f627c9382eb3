// Hopper's instructions, one function each. ELEMENT names the 16-bit type: "bf16" or "f16".

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE float negative_infinity() { return __int_as_float(0xff800000); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// silu(gate) * value
DEVICE float gated(float gate, float value) {
  return __fdividef(gate * value, 1 + fast_exp2(-1.4426950408889634f * gate));
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack(u32 pair) {
  if (ELEMENT[0] == 'b') return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 x;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

DEVICE uint2 pack(float4 x) { return {pack(x.x, x.y), pack(x.z, x.w)}; }
DEVICE float4 unpack(uint2 pairs) {
  float2 low = unpack(pairs.x), high = unpack(pairs.y);
  return {low.x, low.y, high.x, high.y};
}
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Dependent launch: see chain.py.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int Count>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Named barriers between two warpgroups.
DEVICE void await_turn(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
DEVICE void pass_turn(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

template <int Count>
DEVICE void sync_threads(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Count) : "memory");
}

// A pair is a cluster of two programs, which can reach one another's shared memory.
DEVICE void show_barriers_to_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void await_pair() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Barriers in shared memory, which count arrivals and copied bytes.
DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_for_warp(u32 barrier) {
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}
DEVICE void barrier_arrive_in_pair(u32 barrier, int program) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier), "r"(program)
      : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
DEVICE void barrier_wait(u32 barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier), "r"(parity)
      : "memory");
}

DEVICE bool barrier_test(u32 barrier, int parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
      "selp.b32 %0, 1, 0, done; }" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

// To the same place in the pair's other program, where the bytes count at that barrier.
DEVICE void send_to_other(u32 target, float4 v, u32 barrier) {
  asm volatile(
      "{ .reg .b32 target, barrier; mapa.shared::cluster.u32 target, %0, %2;"
      "mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [target], {%3, %4, %5, %6}, [barrier]; }" ::"r"(target), "r"(barrier), "r"(~blockIdx.x % 2),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

// Makes ordinary stores to shared memory visible to the tensor cores and the copy engine.
DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_shared(u32 address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

DEVICE void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value));
}

DEVICE u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
DEVICE uint4 load_shared_chunk(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}
DEVICE float4 load_shared(u32 address) {
  uint4 v = load_shared_chunk(address);
  return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}

// Four matrices of 8 x 8, as the tensor cores take them. Each lane names one row.
DEVICE void load_matrices(u32* m, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

// Whatever lies outside the matrix arrives as zeros.
DEVICE void copy_box(u32 target, const TensorMap* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// One thread's copy of 16 bytes. With no `bytes`, zeros arrive.
// A cache hint here made NVRTC 13.0 emit an illegal instruction.
DEVICE void copy_chunk(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive_after_chunks(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void chunks_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// For a map that `panel_map` made.
DEVICE void copy_panels(u32 target, const TensorMap* map, int row, int panel, u32 barrier, int matrix = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, %2, %3, %4}], [%5];" ::"r"(target), "l"(map), "r"(row), "r"(matrix),
      "r"(panel), "r"(barrier)
      : "memory");
}
DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// The box lands at the same place in both programs, and counts at the same barrier of each.
DEVICE void copy_box_to_pair(u32 target, const TensorMap* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target), "l"(map), "r"(column),
      "r"(row), "r"(barrier), "h"(u16(3))
      : "memory");
}

// Whatever lies outside the matrix is dropped.
DEVICE void store_box(const TensorMap* map, int column, int row, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(map), "r"(column), "r"(row), "r"(source)
               : "memory");
}
DEVICE void store_bytes(void* target, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(target), "r"(source), "r"(bytes) : "memory");
}
DEVICE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void stores_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void stores_wait_until_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Memory that another program of the same kernel is writing, or is waiting for.
DEVICE void store_at_once(float4* target, float4 v) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}
DEVICE float4 load_at_once(const float4* source) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(source) : "memory");
  return v;
}

DEVICE void prefetch_near(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
}

// A matrix in shared memory, in rows of 128 swizzled bytes. `panel_bytes` lie between the panels
// of 64 columns, and matter only when the matrix is read transposed.
DEVICE u64 describe(u32 address, int panel_bytes) {
  return u64((address & 0x3ffff) >> 4) | u64(panel_bytes >> 4) << 16 | u64(1024 >> 4) << 32 |
         u64(1) << 62;
}

// d += a b for a warp: 16 x 16 times 16 x 8.
DEVICE void multiply_in_warp(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b[0]), "r"(b[1]));
}

DEVICE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
DEVICE void products_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving work on these registers across a wait for the tensor cores.
template <int Count>
DEVICE void pin(float (&values)[Count]) {
  UNROLL for (int i = 0; i < Count; i++) asm volatile("" : "+f"(values[i])::"memory");
}
template <int Count>
DEVICE void pin(u32 (&values)[Count]) {
  UNROLL for (int i = 0; i < Count; i++) asm volatile("" : "+r"(values[i])::"memory");
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(Transposed)
#define FIRST_32                                                                           \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32                                                                      \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51," \
  "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// d (+)= a b for a warpgroup: 64 x 16 from registers, times 16 x 64 or 16 x 128 in shared memory.
// A thread holds columns 8j + 2 (lane % 4) and the next: d[4j], d[4j + 1] of row lane / 4 of its
// warp's 16, and d[4j + 2], d[4j + 3] of the row 8 below. `a` is packed in the same order.
template <int Transposed>
DEVICE void multiply(float (&d)[32], const u32* a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEMENT "." ELEMENT
               "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38; }"
               : SUMS_16(0), SUMS_16(16)
               : OPERANDS);
}
template <int Transposed>
DEVICE void multiply(float (&d)[64], const u32* a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." ELEMENT "." ELEMENT
               "{" FIRST_32 "," NEXT_32 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70; }"
               : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
               : OPERANDS);
}

#ifdef PRODUCT
// The same for any width, with `a` in shared memory or in registers. See `nvrtc.product`.
#define ALL_SUMS \
  SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48), SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
DEVICE void multiply_wide(float (&d)[128], u64 a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;"
               "wgmma.mma_async.sync.aligned." PRODUCT ", %128, %129, add, 1, 1" UPRIGHT UPRIGHT "; }"
               : ALL_SUMS
               : "l"(a), "l"(b), "r"(int(add)));
}
DEVICE void multiply_wide(float (&d)[128], const u32* a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %133, 0;"
               "wgmma.mma_async.sync.aligned." PRODUCT ", {%128,%129,%130,%131}, %132, add, 1, 1" UPRIGHT "; }"
               : ALL_SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)));
}
#endif
