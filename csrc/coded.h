// Matrices of integer codes, as `headrace.kernels.coding` defines them.
//
// A code is stored plus half its range, in 4, 5, 6 or 8 bits. A block of a panel is one cell in each
// of that many streams, or those cells in a row where `matrix.h` keeps a single stream. A cell has a
// word for each of the 32 outputs. With 8 bits, cell q holds quad q. Otherwise four cells hold the low
// nibbles of two quads each, and the others the high bits.
// Scales and offsets are [panel][group][32], and factors [panel][32].
//
// Activations are rounded to 8 bits, with a scale for each block.
#pragma once

#include "matrix.h"

namespace headrace {

// The weights that a tile fetches for later: where they begin in the first stream, and how many
// bytes of each stream it covers in each block.
struct Lookahead {
  const char* start;
  int64_t block_bytes;
};

// One token's block of inputs. A span is the half or whole of it that shares a scale of the weights.
struct alignas(kCacheLine) RoundedBlock {
  int8_t codes[kBlockInputs];
  float scale;
  uint32_t starts[2];  // by span: what a sum begins with, to take the codes' excess out again
  float totals[2];     // by span: the sum of the inputs, which meets the offset
};

// The format of every such matrix. Its types only measure: a cell and a block of rounded inputs are
// as long as they would be in 16-bit numbers.
struct Coded {
  enum class Weight : uint16_t {};
  enum class Input : uint16_t {};
};
static_assert(sizeof(RoundedBlock) == kBlockInputs * sizeof(Coded::Input));

// Calls `function` with a value of the matrix's format.
template <class Function>
inline void with_format(const Matrix& matrix, Function function) {
  if (matrix.bits) return function(Coded{});
  with_type(matrix.dtype, [&]<class Weight>(Weight) { function(Format<Weight>{}); });
}

void round_block(const Matrix& matrix, const float* values, RoundedBlock& block);

// `tile` is [blocks][rows].
void multiply_coded_tile(const Matrix& matrix, int64_t panel, const RoundedBlock* tile,
                         int64_t rows, Lookahead ahead, float (*products)[kPanelWidth]);

void add_coded_row(const Matrix& matrix, int64_t output, float scale, float* out);

}  // namespace headrace
