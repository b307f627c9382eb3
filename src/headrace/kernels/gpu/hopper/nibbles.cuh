// What both kernels for int4 weights need. `nibbles.constants` names the types.

DEVICE float scale_value(float scale) { return scale; }
DEVICE float scale_value(u16 bits) {
  float value;
  asm("cvt.f32." SCALE_ELEMENT " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// BASE plus each of two codes that lie 16 bits apart.
DEVICE u32 numbers(u32 word) {
  u32 pair;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(word), "n"(BASE_BITS * 0x10001));
  return pair;
}
