// Products of many tokens with bf16 weights by oneDNN, which uses AMX where there is one.
// A panel in one stream is the layout that it wants, so the weights are not kept twice.
#pragma once

#include "tiles.h"

namespace headrace {

// Two functions of torch's library, or nulls.
struct OneDnn {
  void (*multiply)(int64_t rows, int64_t columns, int64_t depth, int64_t x_stride,
                   int64_t weights_stride, int64_t out_stride, bool add, const BFloat16* x,
                   const BFloat16* weights, float* out, bool is_paired);
  void (*release)(bool is_paired);
};

// Two of AMX's tiles. Every call has this many rows, since each shape is compiled at its first use.
constexpr int64_t kOneDnnRows = 32;

inline const BFloat16* panel_in_order(const Matrix& matrix, int64_t panel) {
  if (matrix.is_one_stream()) return matrix.cell<BFloat16>(panel, 0);
  struct alignas(kCacheLine) Cell {
    BFloat16 weights[kCellWeights];
  };
  thread_local std::vector<Cell> cells;
  cells.resize(matrix.padded_inputs() / 2);
  for (size_t pair = 0; pair < cells.size(); pair++) {
    std::memcpy(&cells[pair], matrix.cell<BFloat16>(panel, 2 * pair), sizeof(Cell));
  }
  return cells[0].weights;
}

// `x` is [tokens, padded inputs], and then rows of anything up to a multiple of `kOneDnnRows`.
// Calls `finish(panel, first token, tokens, products)` for each piece of the result.
template <class Finish>
void multiply_rounded(const OneDnn& onednn, const Matrix& matrix, const BFloat16* x,
                      int64_t tokens, Worker& worker, Finish finish) {
  const int64_t inputs = matrix.padded_inputs(), panels = matrix.panels();
  // Any CPU with AMX has twice the L2 cache that the other kernels count on.
  const int64_t band_rows = round_up(2 * kBandBytes / (inputs * sizeof *x) + 1, 2 * kOneDnnRows);
  worker.for_each(divide_up(tokens, band_rows) * panels, [&](int64_t item) {
    const int64_t start = item / panels * band_rows, panel = item % panels;
    const BFloat16* weights = panel_in_order(matrix, panel);
    for (int64_t first = start; first < std::min(start + band_rows, tokens); first += kOneDnnRows) {
      alignas(kCacheLine) float products[kOneDnnRows][kPanelWidth];
      onednn.multiply(kOneDnnRows, kPanelWidth, inputs, inputs, kPanelWidth, kPanelWidth, false,
                      x + first * inputs, weights, products[0], true);
      finish(panel, first, std::min(kOneDnnRows, tokens - first), products);
    }
  });
  onednn.release(true);
}

}  // namespace headrace
