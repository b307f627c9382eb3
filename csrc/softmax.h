// The arithmetic of attention: a running softmax of some queries over blocks of 64 keys.
//
// Blocks start at multiples of 64, and a key that a query does not see adds an exact zero, so a
// query's result does not depend on the queries beside it.
#pragma once

#include <cmath>

#include "functions.h"
#include "pages.h"

namespace headrace {

constexpr int kBlockKeys = 64;
using KeyMask = uint64_t;  // a bit for each key of a block

// Ranges of one size to fetch during other work, a little at a time: a burst would stall it. They
// take turns, because several streams come from memory faster than one.
class Prefetcher {
 public:
  static constexpr int kStepBytes = 4 * kCacheLine;

  void reset(int64_t range_bytes) {
    range_bytes_ = range_bytes;
    offset_ = count_ = turn_ = 0;
  }
  void add(const void* start) { starts_[count_++] = static_cast<const char*>(start); }

  bool is_done() const { return offset_ >= range_bytes_ || count_ == 0; }

  void step() {
    if (is_done()) return;
    UNROLL for (int i = 0; i < kStepBytes; i += kCacheLine) {
      prefetch_to_l2(starts_[turn_] + offset_ + i);
    }
    if (++turn_ == count_) turn_ = 0, offset_ += kStepBytes;
  }

 private:
  const char* starts_[2 * kBlockKeys];
  int64_t range_bytes_ = 0, offset_ = 0, count_ = 0, turn_ = 0;
};

// A block is passed over four times: keys and values are each widened, then multiplied. One step
// for this many numbers in each pass fetches the whole of a 16-bit block.
constexpr int kNumbersAStep = Prefetcher::kStepBytes;

// The vectors of keys, or of a value's channels, that a tile of queries takes at once.
constexpr int kAttendedVectors = kAccumulators / 6;

// A block's keys as [head dim][64], or else its values as [64][stride].
struct WidenedBlock {
  static constexpr int kNumbersAStep = headrace::kNumbersAStep;
  static constexpr bool kHasWholeTiles = false;

  const float* data;
  int64_t stride;

  Floats keys(int64_t channel, int64_t key) const { return load(data + channel * stride + key); }
  Floats values(int64_t key, int64_t channel) const { return load(data + key * stride + channel); }
};

// A block where it lies in its pages. It is passed over only twice.
template <class T>
struct PagedBlock {
  static constexpr int kNumbersAStep = headrace::kNumbersAStep / 2;
  static constexpr bool kHasWholeTiles = true;

  static bool suits(const Pages& pages) {
    return pages.halves == 2 && pages.page_size % kLanes == 0 &&
           pages.head_dim % (kAttendedVectors * kLanes) == 0;
  }

  const T *key_vectors[kBlockKeys / kLanes], *value_rows[kBlockKeys];
  int64_t page_size;

  Floats keys(int64_t channel, uint64_t key) const {
    return load(key_vectors[key / kLanes] + channel * page_size);
  }
  Floats values(int64_t key, int64_t channel) const { return load(value_rows[key] + channel); }
};

class RunningSoftmax {
 public:
  static constexpr int kMaxQueries = 96, kTileRows = kAccumulators / kAttendedVectors;

  RunningSoftmax(int64_t head_dim, float softcap)
      : dim_(head_dim), stride_(round_up(head_dim, kLanes)), softcap_(softcap) {}

  void add_query(const float* query, float scale) {
    int64_t q = count_++;
    for (int64_t i = 0; i < dim_; i += kLanes) {
      store(queries_ + q * stride_ + i, load(query + i, dim_ - i) * scale);
      store(mixed_ + q * stride_ + i, Floats{});
    }
    peaks_[q] = std::numeric_limits<float>::lowest();
    totals_[q] = Floats{};
  }

  // The length of a row of values: the head's, padded to whole vectors.
  int64_t stride() const { return stride_; }

  // Weighs the block's keys, of which query q sees `seen[q]`. The others may be NaN.
  template <class Block>
  void weigh(const Block& block, const KeyMask* seen, Prefetcher& prefetcher) {
    for_each_tile(seen, [&](int64_t first, auto kRows, KeyMask any) {
      for (int key = 0; key < kBlockKeys; key += kTileWidth) {
        if ((any >> key) << (kBlockKeys - kTileWidth) == 0) continue;
        auto keys = [&block, key](int64_t d, int offset) { return block.keys(d, key + offset); };
        multiply<Block, kRows(), kTileVectors, false>(queries_ + first * stride_, stride_, keys, 0,
                                                      dim_, weights_[first] + key, kBlockKeys,
                                                      prefetcher);
      }
      for (int64_t q = first; q < first + kRows(); q++) exponentiate(q, seen[q]);
    });
  }

  // Adds the block's values by the weights just found. All must be finite.
  template <class Block>
  void mix(const Block& block, const KeyMask* seen, Prefetcher& prefetcher) {
    for_each_tile(seen, [&](int64_t first, auto kRows, KeyMask any) {
      int begin = std::countr_zero(any), end = std::bit_width(any);
      for (int64_t i = 0; i < stride_; i += kTileWidth) {
        auto values = [&block, i](int64_t key, int offset) { return block.values(key, i + offset); };
        auto add = [&](auto kVectors) {
          multiply<Block, kRows(), kVectors(), true>(weights_[first], kBlockKeys, values, begin, end,
                                                     mixed_ + first * stride_ + i, stride_,
                                                     prefetcher);
        };
        if constexpr (Block::kHasWholeTiles) {
          add(std::integral_constant<int, kTileVectors>{});
        } else {
          with_constant<kTileVectors>((stride_ - i) / kLanes, add);
        }
      }
    });
  }

  // Writes a query's output, and returns its log-sum-exp: -infinity if it saw no key.
  float finish(int64_t q, float* out) const {
    float total = sum_lanes(totals_[q]), scale = total == 0 ? 0 : 1 / total;
    for (int64_t i = 0; i < dim_; i += kLanes) {
      store(out + i, load(mixed_ + q * stride_ + i) * scale, dim_ - i);
    }
    return peaks_[q] + std::log(total);
  }

 private:
  static constexpr int kTileVectors = kAttendedVectors;
  static constexpr int kTileWidth = kTileVectors * kLanes;
  static constexpr int kBlockVectors = kBlockKeys / kLanes;

  // Visits the tiles of queries that see any key of the block.
  template <class Visit>
  void for_each_tile(const KeyMask* seen, Visit visit) const {
    for (int64_t first = 0; first < count_; first += kTileRows) {
      int64_t rows = std::min<int64_t>(kTileRows, count_ - first);
      KeyMask any = 0;
      for (int64_t q = first; q < first + rows; q++) any |= seen[q];
      if (any) with_constant<kTileRows>(rows, [&](auto kRows) { visit(first, kRows, any); });
    }
  }

  // out[rows][vectors] = left[rows][begin:end] @ right(begin:end, vectors), or += when `kAdd`.
  template <class Block, int kRows, int kVectors, bool kAdd, class Right>
  [[gnu::noinline, gnu::flatten]] static void multiply(const float* left, int64_t left_stride,
                                                       Right right, int64_t begin, int64_t end,
                                                       float* out, int64_t out_stride,
                                                       Prefetcher& __restrict prefetcher) {
    Floats sums[kRows][kVectors];
    UNROLL for (int row = 0; row < kRows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        sums[row][v] = kAdd ? load(out + row * out_stride + v * kLanes) : Floats{};
      }
    }
    for (int64_t i = begin; i < end; i++) {
      if (i % (Block::kNumbersAStep / kTileWidth) == 0) prefetcher.step();
      Floats operands[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) operands[v] = right(i, v * kLanes);
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats factor = splat(left[row * left_stride + i]);
        UNROLL for (int v = 0; v < kVectors; v++) {
          sums[row][v] = multiply_add(operands[v], factor, sums[row][v]);
        }
      }
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        store(out + row * out_stride + v * kLanes, sums[row][v]);
      }
    }
  }

  // Turns a query's scores into weights relative to its highest score so far.
  void exponentiate(int64_t q, KeyMask seen) {
    const Ints lane_bits = 1 << lane_numbers();
    Floats scores[kBlockVectors], highest = splat(peaks_[q]);
    UNROLL for (int v = 0; v < kBlockVectors; v++) {
      Floats score = load(weights_[q] + v * kLanes);
      if (softcap_) score = soft_cap(score, softcap_);
      if (~seen) score = (lane_bits & int32_t(seen >> v * kLanes)) != 0 ? score : splat(-kInfinity);
      scores[v] = score;
      highest = max(score, highest);
    }
    if (any_lane(highest > peaks_[q])) raise_peak(q, max_lane(highest));
    Floats total = totals_[q], peak = splat(peaks_[q]);
    UNROLL for (int v = 0; v < kBlockVectors; v++) {
      Floats weight = exp(scores[v] - peak);
      store(weights_[q] + v * kLanes, weight);
      total += weight;
    }
    totals_[q] = total;
  }

  void raise_peak(int64_t q, float peak) {
    Floats shrink = exp(splat(peaks_[q] - peak));
    float* mixed = mixed_ + q * stride_;
    for (int64_t i = 0; i < stride_; i += kLanes) store(mixed + i, load(mixed + i) * shrink);
    totals_[q] *= shrink;
    peaks_[q] = peak;
  }

  alignas(kCacheLine) float queries_[kMaxQueries * kMaxHeadDim];
  alignas(kCacheLine) float mixed_[kMaxQueries * kMaxHeadDim];
  alignas(kCacheLine) float weights_[kMaxQueries][kBlockKeys];
  Floats totals_[kMaxQueries];  // summed across lanes only at the end
  float peaks_[kMaxQueries];
  const int64_t dim_, stride_;
  const float softcap_;
  int64_t count_ = 0;
};

}  // namespace headrace
