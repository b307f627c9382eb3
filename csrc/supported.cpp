// Whether this CPU can run this build of the library. The only file compiled for any CPU.

#define REQUIRE(feature) \
  if (!__builtin_cpu_supports(feature)) return false

extern "C" __attribute__((visibility("default"))) int headrace_supported() {
#if !defined(HEADRACE_neon)
  // Every CPU with these two also has F16C, which older compilers cannot ask about.
  REQUIRE("avx2");
  REQUIRE("fma");
#endif
#if defined(HEADRACE_avx512) || defined(HEADRACE_avx512vnni) || defined(HEADRACE_avx512bf16)
  REQUIRE("avx512f");
  REQUIRE("avx512bw");
  REQUIRE("avx512dq");
  REQUIRE("avx512vl");
#endif
#if defined(HEADRACE_avx512vnni) || defined(HEADRACE_avx512bf16)
  REQUIRE("avx512vnni");
#endif
#if defined(HEADRACE_avx512bf16)
  REQUIRE("avx512bf16");
#endif
  return true;
}
