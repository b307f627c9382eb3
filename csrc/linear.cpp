// Matrix products, with the norm before them and the bias, activation and residual after.
#include "norm.h"
#include "onednn.h"

namespace headrace {

struct LinearCall {
  Matrix matrix;
  Rows<const float> x;
  Rows<float> out;
  void* scratch;  // room for float32 [tokens, padded inputs]
  int64_t tokens, add;
  Norm norm;
  const float* bias;
  Activation activation;
  double softcap;  // 0 for none
  OneDnn onednn;
};

namespace {

void finish_tile(const LinearCall& call, int64_t panel, int64_t first_token, int64_t rows,
                 const float (*products)[kPanelWidth]) {
  const int64_t channels = call.matrix.channels(), width = call.matrix.panel_channels();
  for (int64_t column = 0; column < width; column += kLanes) {
    int64_t channel = panel * width + column, available = channels - channel;
    Floats bias{}, value_bias{};
    if (call.bias) bias = load(call.bias + channel, available);
    if (call.bias && call.matrix.gated)
      value_bias = load(call.bias + channels + channel, available);
    for (int64_t row = 0; row < rows; row++) {
      float* out = call.out[first_token + row] + channel;
      // The next panel's: rows are too far apart for the processor to foresee them.
      prefetch_to_l2(out + width);
      Floats y = activate(load(products[row] + column) + bias, call.activation);
      if (call.matrix.gated) y *= load(products[row] + width + column) + value_bias;
      if (call.softcap) y = soft_cap(y, call.softcap);
      if (call.add) y += load(out, available);
      store(out, y, available);
    }
  }
}

std::vector<float> reordered(const Normalized& x, const Matrix& matrix) {
  std::vector<float> plain(matrix.padded_inputs()), ordered(plain.size());
  for (int64_t i = 0; i < matrix.inputs; i += kLanes) store(&plain[i], x.at(i));
  for (int64_t i = 0; i < matrix.inputs; i++) ordered[i] = plain[matrix.order[i]];
  return ordered;
}

template <class Format>
void multiply(const LinearCall& call, Worker& worker) {
  using Input = typename Format::Input;
  const Tiles<Input> tiles(call.scratch, call.tokens, call.matrix);
  worker.for_each(call.tokens, [&](int64_t token) {
    Normalized x(call.x[token], call.matrix.inputs, call.norm);
    if (call.matrix.order) {
      const std::vector<float> ordered = reordered(x, call.matrix);
      return tiles.write(token, 0, tiles.inputs, [&](int64_t i) { return load(&ordered[i]); });
    }
    tiles.write(token, 0, tiles.inputs, [&](int64_t input) { return x.at(input); });
  });

  const int64_t row_bytes = call.matrix.padded_inputs() * sizeof(Input);
  const int64_t band_tiles = std::max(kBandBytes / row_bytes, kBandMinRows) / kTileRows;
  const EvenParts bands{tiles.count, divide_up(tiles.count, band_tiles)};
  const int64_t panels = call.matrix.panels();
  worker.for_each(bands.count * panels, [&](int64_t item) {
    int64_t band = item / panels, panel = item % panels;
    multiply_band<Format>(call.matrix, tiles, bands.first(band), bands.size(band), panel,
                          [&](auto... tile) { finish_tile(call, panel, tile...); });
  });
}

void multiply_with_onednn(const LinearCall& call, Worker& worker) {
  const int64_t inputs = call.matrix.padded_inputs();
  BFloat16* rounded = static_cast<BFloat16*>(call.scratch);
  worker.for_each(call.tokens, [&](int64_t token) {
    Normalized x(call.x[token], call.matrix.inputs, call.norm);
    for (int64_t i = 0; i < inputs; i += kLanes) store(rounded + token * inputs + i, x.at(i));
  });
  multiply_rounded(call.onednn, call.matrix, rounded, call.tokens, worker,
                   [&](auto... piece) { finish_tile(call, piece...); });
}

void linear(const LinearCall& call, Worker& worker) {
  if (call.onednn.multiply) return multiply_with_onednn(call, worker);
  with_format(call.matrix, [&]<class F>(F) { multiply<F>(call, worker); });
}

}  // namespace

EXPORT_KERNEL(linear, LinearCall);

}  // namespace headrace
