// Packing, reading and multiplying matrices of integer codes.
#include "bytes.h"
#include "tiles.h"

namespace headrace {
namespace {

constexpr int kQuads = kBlockInputs / 4;
constexpr uint32_t kEachByte = 0x01010101;

// `Layout<bits, span>`. No sum of a span overflows half a word: 2^(bits - 1) * 127 * span / 2.
template <int kBitsOfCode, int kInputsOfSpan>
struct Layout {
  static constexpr int kBits = kBitsOfCode, kSpan = kInputsOfSpan;
};

template <class Function>
inline void with_layout(const Matrix& matrix, Function function) {
  const bool halved = matrix.group < kBlockInputs;
  if (matrix.bits == 4) return halved ? function(Layout<4, 16>{}) : function(Layout<4, 32>{});
  if (matrix.bits == 5) return function(Layout<5, 32>{});
  if (matrix.bits == 6) return function(Layout<6, 16>{});
  return halved ? function(Layout<8, 16>{}) : function(Layout<8, 32>{});
}

// Where the bits of a quad's codes lie that are above their low nibbles.
struct HighBits {
  int stream, shift;
  uint32_t mask;
};
constexpr HighBits high_bits(int bits, int quad) {
  const int count = bits - 4, first = quad * count;
  return {4 + first / 8, first % 8, ((1u << count) - 1) * kEachByte};
}

// A quad of one output, or of a vector of them, whose cells `word(stream)` reads.
template <int kBits, class Word>
inline auto unpack(int quad, Word word) {
  if constexpr (kBits == 8) {
    return word(quad);
  } else {
    auto codes = word(quad / 2) >> (quad % 2 * 4) & 15 * kEachByte;
    if constexpr (kBits > 4) {
      const auto [stream, shift, mask] = high_bits(kBits, quad);
      codes |= (shift > 4 ? word(stream) >> (shift - 4) : word(stream) << (4 - shift)) & mask << 4;
    }
    return codes;
  }
}

uint32_t* words_of(const Matrix& matrix, int64_t panel) {
  return reinterpret_cast<uint32_t*>(matrix.cell<Coded::Weight>(panel, 0));
}

int64_t stream_words(const Matrix& matrix) { return matrix.stream_stride / 2; }
int64_t block_words(const Matrix& matrix) { return matrix.block_stride() / 2; }

// Where the scales and offsets of a panel's input begin.
int64_t group_start(const Matrix& matrix, int64_t panel, int64_t input) {
  const int shift = std::countr_zero(uint64_t(matrix.group));
  const int64_t groups = ((matrix.padded_inputs() - 1) >> shift) + 1;
  return (panel * groups + (input >> shift)) * kPanelWidth;
}

struct PackCodesCall {
  Matrix matrix;
  const uint32_t* quads;  // int8 [count, padded inputs]
  int64_t first_row, count;
};

template <int kBits>
void pack_row(const Matrix& matrix, int64_t output, const uint32_t* quads) {
  constexpr uint32_t kSigns = kEachByte << (kBits - 1), kKept = kEachByte * ((1 << kBits) - 1);
  const auto [panel, column] = matrix.place(output);
  const int64_t blocks = matrix.padded_inputs() / kBlockInputs, stride = stream_words(matrix);
  uint32_t* to = words_of(matrix, panel) + column;
  for (int64_t block = 0; block < blocks; block++, to += block_words(matrix)) {
    uint32_t words[kBits] = {};
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      const uint32_t codes = (quads[block * kQuads + quad] ^ kSigns) & kKept;
      if constexpr (kBits == 8) {
        words[quad] = codes;
      } else {
        const auto [stream, shift, mask] = high_bits(kBits, quad);
        words[quad / 2] |= (codes & 15 * kEachByte) << (quad % 2 * 4);
        if constexpr (kBits > 4) words[stream] |= (codes >> 4 & mask) << shift;
      }
    }
    UNROLL for (int i = 0; i < kBits; i++) to[i * stride] = words[i];
  }
}

void pack_codes(const PackCodesCall& call, Worker& worker) {
  const int64_t row_quads = call.matrix.padded_inputs() / 4;
  with_layout(call.matrix, [&]<class L>(L) {
    worker.for_each(call.count, [&](int64_t row) {
      pack_row<L::kBits>(call.matrix, call.first_row + row, call.quads + row * row_quads);
    });
  });
}

template <int kBits, class Scale>
void add_row(const Matrix& matrix, int64_t output, float scale, float* out) {
  const auto [panel, column] = matrix.place(output);
  const float factor = matrix.factors[panel * kPanelWidth + column];
  for (int64_t first = 0; first < matrix.inputs; first += 4) {
    const uint32_t* cell =
        words_of(matrix, panel) + first / kBlockInputs * block_words(matrix) + column;
    const uint32_t codes = unpack<kBits>(
        first / 4 % kQuads, [&](int stream) { return cell[stream * stream_words(matrix)]; });
    const int64_t group = group_start(matrix, panel, first) + column;
    const float step = to_float(static_cast<const Scale*>(matrix.scales)[group]);
    const float offset = matrix.offsets ? matrix.offsets[group] : 0;
    for (int64_t i = first; i < std::min(first + 4, matrix.inputs); i++) {
      const int code = int(codes >> (i % 4 * 8) & 255) - (1 << (kBits - 1));
      out[matrix.order ? matrix.order[i] : i] += (code * step + offset) * factor * scale;
    }
  }
}

template <class L>
void round_spans(const float* values, RoundedBlock& block) {
  // Adding this leaves the nearest integer in a float's low bits.
  constexpr float kRounder = 3 << 22, kLeastPeak = 1e-30f;
  Floats peaks = splat(kLeastPeak);
  UNROLL for (int i = 0; i < kBlockInputs; i += kLanes) {
    peaks = max(peaks, Floats(Words(load(values + i)) & 0x7fffffff));
  }
  const float peak = max_lane(peaks), ratio = 127 / peak;
  float scale = peak / 127;
  UNROLL for (int span = 0; span < kBlockInputs / L::kSpan; span++) {
    Floats sums{};
    UNROLL for (int i = span * L::kSpan; i < (span + 1) * L::kSpan; i += kLanes) {
      const Floats shifted = load(values + i) * ratio + kRounder;
      store_bytes(block.codes + i, Ints(shifted) - std::bit_cast<int32_t>(kRounder));
      sums += shifted - kRounder;
    }
    const float sum = sum_lanes(sums);
    scale += 0 * sum;  // keeps a NaN, which no code can hold
    auto start = [&](float part) {
      return std::bit_cast<uint32_t>(kRounder - part) * kExcess<L::kBits> -
             std::bit_cast<uint32_t>(kRounder) * kExcess<L::kBits>;
    };
    block.totals[span] = sum * scale;
    block.starts[span] = start(sum);
    if constexpr (kSumsInHalves<L::kBits>) {
      const float high = sum_lanes((lane_numbers() & 2) != 0 ? sums : Floats{});
      block.starts[span] = start(high) << 16 | (start(sum - high) & 0xffff);
    }
  }
  block.scale = scale;
}

inline Floats load_scales(const Matrix& matrix, int64_t index) {
  if (matrix.dtype == Dtype::kFloat16) return load((const Float16*)matrix.scales + index);
  if (matrix.dtype == Dtype::kFloat32) return load((const float*)matrix.scales + index);
  return load((const BFloat16*)matrix.scales + index);
}

// Adds one span's products with `kVectors` vectors of outputs. `cell`, `group` and `products` begin
// at the first of them.
template <class L, int kRows, int kVectors>
[[gnu::always_inline]] inline void add_span(const Matrix& matrix, const uint32_t* cell,
                                            int64_t group, const RoundedBlock* x, int span,
                                            float* __restrict products) {
  Ints sums[kRows][kVectors];
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (int v = 0; v < kVectors; v++) sums[row][v] = Ints(Words{} + x[row].starts[span]);
  }
  UNROLL for (int i = 0; i < L::kSpan / 4; i++) {
    const int quad = span * L::kSpan / 4 + i;
    Words codes[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      codes[v] = in_register(unpack<L::kBits>(quad, [&](int stream) {
        return load_bits<Words>(cell + stream * stream_words(matrix) + v * kLanes);
      }));
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      const Words inputs = Words{} + load_bits<uint32_t>(x[row].codes + 4 * quad);
      UNROLL for (int v = 0; v < kVectors; v++) {
        sums[row][v] = dot_quads<L::kBits>(codes[v], inputs, sums[row][v]);
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; v++) {
    const Floats scales = load_scales(matrix, group + v * kLanes);
    UNROLL for (int row = 0; row < kRows; row++) {
      float* to = products + row * kPanelWidth + v * kLanes;
      store(to, multiply_add(total_of<L::kBits>(sums[row][v]), scales * x[row].scale, load(to)));
    }
  }
  if (!matrix.offsets) return;
  UNROLL for (int v = 0; v < kVectors; v++) {
    const Floats offsets = load(matrix.offsets + group + v * kLanes);
    UNROLL for (int row = 0; row < kRows; row++) {
      float* to = products + row * kPanelWidth + v * kLanes;
      store(to, multiply_add(offsets, splat(x[row].totals[span]), load(to)));
    }
  }
}

// GCC drops a call to a function that only fetches.
template <int kBits>
[[gnu::always_inline]] inline void fetch_block(const Matrix& matrix, Lookahead ahead) {
  if (matrix.is_one_stream()) {
    // Unrolled, these would be reordered, which slows Zen 5 by a fifth.
    for (int64_t i = 0; i < ahead.block_bytes; i += kCacheLine) prefetch_to_l2(ahead.start + i);
    return;
  }
  UNROLL for (int stream = 0; stream < kBits; stream++) {
    const char* later = ahead.start + stream * stream_words(matrix) * 4;
    prefetch_to_l2(later);
    if (ahead.block_bytes > kCacheLine) prefetch_to_l2(later + kCacheLine);
  }
}

// The integer sums take the registers, so the float sums stay in `products`.
template <class L, int kRows>
[[gnu::noinline]] void multiply_rows(const Matrix matrix, int64_t panel, const RoundedBlock* tile,
                                     Lookahead ahead, float* __restrict products) {
  constexpr int kVectors = kPanelVectors / passes(kRows);
  const uint32_t* cell = words_of(matrix, panel);
  const int64_t panel_scales = group_start(matrix, 1, 0), block_stride = block_words(matrix);
  const int64_t scale_bytes = matrix.dtype == Dtype::kFloat32 ? 4 : 2;
  const char* later_scales = (const char*)matrix.scales + panel_scales * scale_bytes;
  int64_t group = panel * panel_scales;
  UNROLL for (int i = 0; i < kRows * kPanelWidth; i += kLanes) store(products + i, Floats{});
  for (int64_t first = 0; first < matrix.inputs; first += kBlockInputs) {
    fetch_block<L::kBits>(matrix, ahead);
    UNROLL for (int span = 0; span < kBlockInputs / L::kSpan; span++) {
      prefetch_to_l2(later_scales + group * scale_bytes);
      if (scale_bytes > 2) prefetch_to_l2(later_scales + group * scale_bytes + kCacheLine);
      if (matrix.offsets) {
        prefetch_to_l2(matrix.offsets + panel_scales + group);
        prefetch_to_l2(matrix.offsets + panel_scales + group + kPanelWidth / 2);
      }
      _Pragma("GCC unroll 1") for (int at = 0; at < kPanelWidth; at += kVectors * kLanes) {
        // GCC otherwise broadcasts every input before this loop, and spills them all.
        asm volatile("" : "+r"(tile));
        add_span<L, kRows, kVectors>(matrix, cell + at, group + at, tile, span, products + at);
      }
      const int64_t span_end = first + (span + 1) * L::kSpan;
      if ((span_end & (matrix.group - 1)) == 0) group += kPanelWidth;
    }
    ahead.start += ahead.block_bytes, cell += block_stride, tile += kRows;
  }
  for (int i = 0; i < kRows * kPanelWidth; i += kLanes) {
    const float* factors = matrix.factors + panel * kPanelWidth + i % kPanelWidth;
    store(products + i, load(products + i) * load(factors));
  }
}

}  // namespace

EXPORT_KERNEL(pack_codes, PackCodesCall);

void round_block(const Matrix& matrix, const float* values, RoundedBlock& block) {
  with_layout(matrix, [&]<class L>(L) { round_spans<L>(values, block); });
}

void multiply_coded_tile(const Matrix& matrix, int64_t panel, const RoundedBlock* tile,
                         int64_t rows, Lookahead ahead, float (*products)[kPanelWidth]) {
  with_layout(matrix, [&]<class L>(L) {
    with_constant<kTileRows>(rows, [&](auto kRows) {
      multiply_rows<L, kRows()>(matrix, panel, tile, ahead, products[0]);
    });
  });
}

void add_coded_row(const Matrix& matrix, int64_t output, float scale, float* out) {
  with_layout(matrix, [&]<class L>(L) {
    with_type(matrix.dtype,
              [&]<class Scale>(Scale) { add_row<L::kBits, Scale>(matrix, output, scale, out); });
  });
}

}  // namespace headrace
