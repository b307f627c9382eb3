// The inner loops of matrix products.
//
// Each output is one chain of multiply-adds in the order of the inputs, so it depends neither on
// the other tokens nor on the number of threads.
#pragma once

#include "coded.h"
#include "functions.h"

namespace headrace {

enum class Activation : int64_t { kNone, kSilu, kGelu, kGeluTanh };

constexpr int kPanelVectors = kPanelWidth / kLanes;
// A tile is the tokens that are multiplied together, with their sums in registers.
constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTileRows = std::min(8, kAccumulators / kTileVectors);
// A tall tile takes several passes over a panel if its registers cannot span the width.
constexpr int passes(int64_t rows) { return rows <= 2 ? 1 : kPanelVectors / kTileVectors; }
// A band is the tiles that stay in the L2 cache while every panel passes by.
constexpr int64_t kBandBytes = 256 << 10;
// With fewer tokens than this in a band, reading the weights again for each would dominate.
constexpr int64_t kBandMinRows = 48;
// How far ahead each of many streams of weights is fetched, and how far a single one.
constexpr int64_t kPrefetchBytes = 512, kOneStreamPrefetchBytes = 8192;

// Cuts `total` things into `count` parts whose sizes differ by at most one.
struct EvenParts {
  int64_t total, count;
  int64_t first(int64_t part) const { return total * part / count; }
  int64_t size(int64_t part) const { return first(part + 1) - first(part); }
  int64_t part_of(int64_t thing) const { return ((thing + 1) * count - 1) / total; }
};

// The tokens that meet a matrix, cut into tiles, each stored as [blocks][rows][32 inputs].
template <class Input>
struct Tiles : EvenParts {
  Tiles(void* room, int64_t tokens, const Matrix& matrix)
      : EvenParts{tokens, divide_up(tokens, kTileRows)},
        data(static_cast<Input*>(room)),
        inputs(matrix.padded_inputs()),
        matrix(matrix) {}

  // Sets whole blocks of a token's inputs, of which `values(input)` gives a vector at a time.
  template <class Values>
  void write(int64_t token, int64_t start, int64_t end, Values values) const {
    const int64_t tile = part_of(token), top = first(tile), rows = size(tile);
    Input* to = data + top * inputs + (token - top) * kBlockInputs;
    for (int64_t block = start; block < end; block += kBlockInputs) {
      if constexpr (std::is_same_v<Input, Coded::Input>) {
        alignas(kCacheLine) float whole[kBlockInputs];
        for (int i = 0; i < kBlockInputs; i += kLanes) store(whole + i, values(block + i));
        round_block(matrix, whole, *reinterpret_cast<RoundedBlock*>(to + block * rows));
      } else {
        for (int i = 0; i < kBlockInputs; i += kLanes) {
          store(to + block * rows + i, values(block + i));
        }
      }
    }
  }

  Input* data;
  int64_t inputs;
  const Matrix& matrix;
};

template <class Format, int kRows>
[[gnu::noinline]] void multiply_tile(const Matrix& matrix, const typename Format::Weight* panel,
                                     const typename Format::Input* tile, Lookahead ahead,
                                     float (*products)[kPanelWidth]) {
  using Weight = typename Format::Weight;
  constexpr int kPasses = passes(kRows), kVectors = kPanelVectors / kPasses;
  constexpr int kLines = kCellWeights * sizeof(Weight) / kCacheLine / kPasses;  // of a cell, a pass
  const int64_t blocks = matrix.padded_inputs() / kBlockInputs,
                stream_stride = matrix.stream_stride, block_stride = matrix.block_stride();
  const bool is_one_stream = matrix.is_one_stream();
  const int64_t pair_bytes = ahead.block_bytes / kPasses / (block_stride / kCellWeights);
  const int64_t line_stride = pair_bytes / kLines;
  const int64_t later_stride = is_one_stream ? pair_bytes : stream_stride * sizeof(Weight);
  // With little to compute, the processor follows a single stream best by itself.
  const bool fetches = !is_one_stream || kRows > 2;
  for (int pass = 0; pass < kPasses; pass++) {
    const int column = pass * kVectors * kLanes;
    Floats sums[kRows][kVectors];
    UNROLL for (int row = 0; row < kRows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[row][v] = Floats{};
    }
    for (int64_t block = 0; block < blocks; block++) {
      const Weight* weights = panel + block * block_stride + cell_offset<Weight>(0, column);
      const char* later = ahead.start + (pass * blocks + block) * ahead.block_bytes / kPasses;
      const auto* x = tile + block * kBlockInputs * kRows;
      _Pragma("GCC unroll 1") for (int input = 0; input < kBlockInputs; input += 2) {
        UNROLL for (int line = 0; line < kLines; line++) {
          if (fetches) prefetch_to_l2(later + line * line_stride);
          if (kRows > 4) prefetch_to_l1((const char*)(weights + block_stride) + line * kCacheLine);
        }
        if (kRows > 4) prefetch_to_l1(x + (kBlockInputs + input) * kRows);
        Format::add_pair(weights, x + input, sums);
        weights += stream_stride;
        later += later_stride;
      }
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        store(products[row] + column + v * kLanes, sums[row][v]);
      }
    }
  }
}

inline Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    default:
      return x;
  }
}

// Multiplies some tiles by one panel, and calls `finish(first token, tokens, products)` for each.
template <class Format, class Finish>
void multiply_band(const Matrix& matrix, Tiles<typename Format::Input> tiles, int64_t first_tile,
                   int64_t tile_count, int64_t panel, Finish finish) {
  using Weight = typename Format::Weight;
  const int64_t panel_bytes = matrix.panel_stride() * sizeof(Weight);
  const Weight* weights = matrix.cell<Weight>(panel, 0);
  // A lone pass fetches just ahead of itself. Several each fetch a part of the next panel.
  constexpr bool kCoded = std::is_same_v<Format, Coded>;
  const bool is_alone = tile_count == 1 && (kCoded || passes(tiles.size(first_tile)) == 1);
  const int64_t just_ahead = matrix.is_one_stream() ? kOneStreamPrefetchBytes : kPrefetchBytes;
  const char* later = (const char*)weights + (is_alone ? just_ahead : panel_bytes);
  const int64_t block_bytes = divide_up(matrix.block_stride() * sizeof(Weight), tile_count);
  for (int64_t i = 0; i < tile_count; i++) {
    int64_t first = tiles.first(first_tile + i), rows = tiles.size(first_tile + i);
    auto* tile = tiles.data + first * tiles.inputs;
    Lookahead ahead{later + panel_bytes * i / tile_count, block_bytes};
    alignas(kCacheLine) float products[kTileRows][kPanelWidth];
    if constexpr (kCoded) {
      multiply_coded_tile(matrix, panel, (const RoundedBlock*)tile, rows, ahead, products);
    } else {
      with_constant<kTileRows>(rows, [&](auto kRows) {
        multiply_tile<Format, kRows()>(matrix, weights, tile, ahead, products);
      });
    }
    finish(first, rows, products);
  }
}

}  // namespace headrace
