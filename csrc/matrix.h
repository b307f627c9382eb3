// Packed weights, and the products of their formats.
//
// Outputs are cut into panels of 32; a gated panel holds 16 gates and then their 16 values. Inputs
// are padded with zeros to whole blocks of 32, which are 16 pairs. A cell is one pair of inputs by
// one panel of outputs, and the cells are stored as [pair][panel][block]. A product therefore reads
// 16 long streams side by side, which an Ice Lake core does about 1.4 times as fast as a single one.
// Zen 5 reads a single stream about 1.25 times as fast, so there they are [panel][block][pair].
//
// A format says how a cell is stored, what the activations are converted to, and how the two are
// multiplied. `coded.h` has the format of quantized weights.
#pragma once

#include "call.h"

namespace headrace {

constexpr int kPanelWidth = 32;
constexpr int kBlockInputs = 32;
constexpr int kCellWeights = 2 * kPanelWidth;

struct Matrix {
  void* data;
  Dtype dtype;  // of the weights, or of the scales of codes
  int64_t outputs, inputs, gated;
  int64_t stream_stride;  // in weights, from a pair to the next
  // For codes. The others have 0 bits.
  int64_t bits, group;
  const void* scales;
  const float *offsets, *factors;
  const int32_t* order;  // the input that each column multiplies, unless it is its own

  // The channels of a product, and how many of them a panel yields.
  int64_t channels() const { return gated ? outputs / 2 : outputs; }
  int64_t panel_channels() const { return gated ? kPanelWidth / 2 : kPanelWidth; }
  int64_t panels() const { return divide_up(channels(), panel_channels()); }
  int64_t padded_inputs() const { return round_up(inputs, kBlockInputs); }

  // The weights of one block, and of one panel, in each stream.
  bool is_one_stream() const { return stream_stride == kCellWeights; }
  int64_t block_cells() const { return bits ? bits : kBlockInputs / 2; }
  int64_t block_stride() const { return kCellWeights * (is_one_stream() ? block_cells() : 1); }
  int64_t panel_stride() const { return padded_inputs() / kBlockInputs * block_stride(); }

  template <class Weight>
  Weight* cell(int64_t panel, int64_t input) const {
    int64_t block = input / kBlockInputs, pair = input % kBlockInputs / 2;
    return static_cast<Weight*>(data) + pair * stream_stride + panel * panel_stride() +
           block * block_stride();
  }

  struct Place {
    int64_t panel, column;
  };
  Place place(int64_t output) const {
    int64_t channel = output % channels(), half = output / channels();
    return {channel / panel_channels(), channel % panel_channels() + half * panel_channels()};
  }
};

// A cell is [2][32], but [32][2] in bf16: there the pair shares a word, from which one instruction
// takes either number, or multiplies both.
template <class Weight>
constexpr bool kPaired = std::is_same_v<Weight, BFloat16>;

template <class Weight>
constexpr int64_t cell_offset(int64_t input, int64_t column) {
  return kPaired<Weight> ? 2 * column + input % 2 : input % 2 * kPanelWidth + column;
}

// Widens the weights to float32, and multiplies there.
template <class Stored>
struct Format {
  using Weight = Stored;
  using Input = float;

  // Adds the products of two inputs. Rows of `x` are `kBlockInputs` apart.
  template <int kRows, int kVectors>
  static void add_pair(const Weight* weights, const Input* x, Floats (&sums)[kRows][kVectors]) {
    UNROLL for (int input = 0; input < 2; input++) {
      Floats widened[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) widened[v] = widen(weights, input, v * kLanes);
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats factor = splat(x[row * kBlockInputs + input]);
        UNROLL for (int v = 0; v < kVectors; v++) {
          sums[row][v] = multiply_add(widened[v], factor, sums[row][v]);
        }
      }
    }
  }

  static Floats widen(const Weight* weights, int input, int column) {
    if constexpr (kPaired<Weight>) {
      Words pairs = load_bits<Words>(weights + 2 * column);
      return Floats(input == 0 ? pairs << 16 : pairs & 0xffff0000);
    } else {
      return load(weights + input * kPanelWidth + column);
    }
  }
};

#if defined(__AVX512BF16__)
// Rounds the activations to bf16, and multiplies two inputs in one instruction.
template <>
struct Format<BFloat16> {
  using Weight = BFloat16;
  using Input = BFloat16;

  template <int kRows, int kVectors>
  static void add_pair(const Weight* weights, const Input* x, Floats (&sums)[kRows][kVectors]) {
    UNROLL for (int row = 0; row < kRows; row++) {
      Words factors = Words{} + load_bits<uint32_t>(x + row * kBlockInputs);
      UNROLL for (int v = 0; v < kVectors; v++) {
        sums[row][v] = dot_pairs(load_bits<Words>(weights + 2 * v * kLanes), factors, sums[row][v]);
      }
    }
  }
};
#endif

}  // namespace headrace
