// One layer's pool of keys and values: [pages][2][kv heads], then keys as [head dim][page size]
// and values as [page size][head dim]. With keys transposed, a vector holds one channel of many
// keys, and scores need no sums across lanes. A latent pool has one half, laid out as values.
#pragma once

#include "call.h"

namespace headrace {

constexpr int kMaxHeadDim = 576;

// The two floats of eight bits. Either is a float16 that lost the end of its mantissa, and E4M3 the
// top of its exponent too, which leaves it 256 times too small.
enum class E4M3 : int8_t {};
enum class E5M2 : int8_t {};

template <class T>
concept Float8 = std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2>;

using Float8Lanes = int8_t __attribute__((vector_size(kLanes)));

inline Shorts sign_extend(Float8Lanes x) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepi8_epi16(__m128i(x)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(std::bit_cast<int64_t>(x))));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

template <Float8 T>
inline Floats load(const T* from) {
  const Shorts bits = sign_extend(load_bits<Float8Lanes>(from));
  if constexpr (std::is_same_v<T, E5M2>) return from_float16(bits << 8);
  return from_float16(bits << 7 & 0xbfff) * 256.f;
}

template <Float8 T>
inline float to_float(T x) {
  return load(&x, 1)[0];
}

// Rounds to the nearest, ties to even, and saturates.
template <Float8 T>
inline void store(T* to, Floats x) {
  constexpr bool kWide = std::is_same_v<T, E5M2>;
  const Floats most = splat(kWide ? 57344 : 448), least = splat(kWide ? 0x1p-14f : 0x1p-6f);
  Floats size = Floats(Words(x) & 0x7fffffff);
  size = size < most ? size : most;
  // Beside this power of two, a float32 has no room for the bits that must go.
  const Floats large =
      Floats(Words(size > least ? size : least) & 0x7f800000) * (kWide ? 0x1p21f : 0x1p20f);
  size = size + large - large;
  const Shorts bits = kWide ? to_float16(size) >> 8 : to_float16(size * 0x1p-8f) >> 7;
  const Shorts signs = __builtin_convertvector(Words(x) >> 31 << 7, Shorts);
  const Float8Lanes cells = __builtin_convertvector(bits | signs, Float8Lanes);
  std::memcpy(to, &cells, sizeof cells);
}

// It begins as `Dtype` does.
enum class PageType : int64_t { kE4M3 = 3, kE5M2 };

template <class Function>
inline void with_type(PageType type, Function function) {
  with_type(Dtype(type), function);
  if (type == PageType::kE4M3) function(E4M3{});
  if (type == PageType::kE5M2) function(E5M2{});
}

struct Pages {
  void* data;
  PageType dtype;
  Rows<const int32_t> table;
  int64_t page_size, query_heads, kv_heads, head_dim, halves;
  Rows<const float> units;  // [2][kv heads]; may be null

  int64_t group() const { return query_heads / kv_heads; }

  // What a stored 1 stands for among a head's keys (half 0) or values (half 1).
  template <class T>
  float unit(int64_t half, int64_t head) const {
    return Float8<T> && units.data ? units[half][head] : 1;
  }

  // The start of a head's keys in the `index`-th page of a row.
  template <class T>
  T* keys(int64_t row, int64_t index, int64_t head) const {
    int64_t first = table[row][index] * halves * kv_heads;
    return static_cast<T*>(data) + (first + head) * page_size * head_dim;
  }

  template <class T>
  T* values(int64_t row, int64_t index, int64_t head) const {
    return keys<T>(row, index, (halves - 1) * kv_heads + head);
  }
};

}  // namespace headrace
