// Paged attention for any number of queries a row: which keys are read, by whom, and how partial
// results are merged. `headrace.kernels.cpu.spans` divides the work; softmax.h does the arithmetic.
#include "softmax.h"

namespace headrace {

struct AttendCall {
  Pages pages;
  Tokens tokens;
  Rows<const float> queries;
  Rows<float> out, lse;  // `lse` may be null
  const float* sinks;    // may be null
  const int32_t* work;
  float* parts;                 // [parts][query heads][head dim + 1]: outputs, each with its lse
  int64_t token_count, window;  // 0 for no window
  int64_t chunked;
  double scale, softcap;        // 0 for no cap
};

namespace {

// Some tokens, and a range of keys that they all keep in the same pages.
struct Span {
  int32_t first_member, member_count, key_start, key_end;
  int32_t level;  // how many other spans of these tokens come before it
};

struct Work {
  explicit Work(const int32_t* words)
      : span_count(words[0]),
        splits(words[1]),
        tokens(words[2]),
        spans(reinterpret_cast<const Span*>(words + 3)),
        first_spans(reinterpret_cast<const int32_t*>(spans + span_count)),
        members(first_spans + tokens + 1) {}

  // A token has a part of its result for each split of each of its spans.
  int64_t first_part(int64_t token) const { return first_spans[token] * splits; }
  int64_t part_count(int64_t token) const { return first_part(token + 1) - first_part(token); }

  int64_t span_count, splits, tokens;
  const Span* spans;
  const int32_t *first_spans, *members;
};

// The keys of the block at `base` that lie from `start` up to `end`.
KeyMask keys_between(int64_t base, int64_t start, int64_t end) {
  auto below = [](int64_t n) { return n <= 0 ? 0 : n >= 64 ? ~KeyMask{} : (KeyMask{1} << n) - 1; };
  return below(end - base) & ~below(start - base);
}

// The keys that one token sees.
struct Sight {
  int64_t start = 0, visible = 0;
  uint64_t ancestors = 0;

  int64_t end() const { return visible + std::bit_width(ancestors); }

  KeyMask in_block(int64_t base) const {
    int64_t shift = visible - base;
    KeyMask tree = std::abs(shift) >= 64 ? 0
                   : shift >= 0          ? ancestors << shift
                                         : ancestors >> -shift;
    return keys_between(base, start, visible) | tree;
  }
};

Sight sight_of(const AttendCall& call, int64_t token) {
  const Tokens& tokens = call.tokens;
  if (tokens.rows[token] < 0) return {};
  const int64_t visible = tokens.visible[token], position = tokens.positions[token];
  uint64_t ancestors = tokens.ancestors[token];
  int64_t start = call.window ? position + 1 - call.window : 0;
  if (call.chunked) {
    start = position - position % call.window;
    for (int64_t hidden = visible; hidden < start; hidden++) ancestors &= ancestors - 1;
  }
  return {std::max<int64_t>(0, std::min(start, visible)), visible, ancestors};
}

// Reads one head of one row a block at a time, widened to float32 or in place. Only pages with a
// wanted key are read.
template <class T>
struct BlockReader {
  const Pages& pages;
  int64_t row, head;
  Prefetcher& prefetcher;

  // Visits each stretch of the block that lies in one page.
  template <class Visit>
  void for_each_page(int64_t base, KeyMask wanted, Visit visit) const {
    int64_t index = base / pages.page_size, slot = base % pages.page_size;
    for (int64_t key = 0, count; key < kBlockKeys; key += count, index++, slot = 0) {
      count = std::min(pages.page_size - slot, kBlockKeys - key);
      if (wanted & keys_between(0, key, key + count)) visit(index, slot, key, count);
    }
  }

  void read_latent_keys(int64_t base, KeyMask wanted, float* block) const {
    const int64_t dim = pages.head_dim;
    const T* slots[kBlockKeys] = {};
    for_each_page(base, wanted, [&](int64_t index, int64_t slot, int64_t key, int64_t count) {
      const T* from = pages.values<T>(row, index, head) + slot * dim;
      for (int64_t i = 0; i < count; i++) slots[key + i] = from + i * dim;
    });
    for (int64_t key = 0; key < int64_t(std::bit_width(wanted)); key += kLanes) {
      for (int64_t d = 0; d < dim; d += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) {
          square[i] = slots[key + i] ? load(slots[key + i] + d, dim - d) : Floats{};
        }
        transpose(square);
        float* to = block + d * kBlockKeys + key;
        UNROLL for (int i = 0; i < kLanes; i++) store(to + i * kBlockKeys, square[i]);
      }
    }
  }

  void read_keys(int64_t base, KeyMask wanted, float* block) const {
    if (pages.halves == 1) return read_latent_keys(base, wanted, block);
    const int64_t dim = pages.head_dim, page_size = pages.page_size;
    for_each_page(base, wanted, [&](int64_t index, int64_t slot, int64_t key, int64_t count) {
      const T* from = pages.keys<T>(row, index, head) + slot;
      float* to = block + key;
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) {
        for (int64_t d = 0; d < dim; d++) {
          if (d % (kNumbersAStep / kLanes) == 0) prefetcher.step();
          store(to + d * kBlockKeys + i, load(from + d * page_size + i));
        }
      }
      for (; i < count; i++) {
        for (int64_t d = 0; d < dim; d++)
          to[d * kBlockKeys + i] = to_float(from[d * page_size + i]);
      }
    });
  }

  void read_values(int64_t base, KeyMask wanted, float* block, int64_t stride) const {
    const int64_t dim = pages.head_dim;
    for_each_page(base, wanted, [&](int64_t index, int64_t slot, int64_t key, int64_t count) {
      const T* from = pages.values<T>(row, index, head) + slot * dim;
      // Unpadded rows follow one another on both sides.
      int64_t runs = dim == stride ? 1 : count, length = count * dim / runs;
      for (int64_t run = 0; run < runs; run++) {
        float* to = block + (key + run) * stride;
        for (int64_t i = 0; i < length; i += kLanes) {
          if (i % kNumbersAStep == 0) prefetcher.step();
          store(to + i, load(from + run * dim + i, length - i));
        }
      }
    });
    KeyMask holes = ~wanted & keys_between(0, std::countr_zero(wanted), std::bit_width(wanted));
    for (; holes; holes &= holes - 1) {
      std::fill_n(block + std::countr_zero(holes) * stride, stride, 0.f);
    }
  }

  PagedBlock<T> locate(int64_t base, KeyMask wanted) const {
    static constexpr T kZeros[kMaxHeadDim] = {};
    PagedBlock<T> block;
    block.page_size = pages.page_size;
    // Keys that nobody sees may be any that can be read, but such values must be finite.
    const int64_t some_page = (base + std::countr_zero(wanted)) / pages.page_size;
    std::ranges::fill(block.key_vectors, pages.keys<T>(row, some_page, head));
    if (~wanted) std::ranges::fill(block.value_rows, kZeros);
    for_each_page(base, wanted, [&](int64_t index, int64_t slot, int64_t key, int64_t count) {
      const T* keys = pages.keys<T>(row, index, head) + slot;
      const T* values = pages.values<T>(row, index, head) + slot * pages.head_dim;
      for (int64_t i = 0; i < count; i += kLanes) block.key_vectors[(key + i) / kLanes] = keys + i;
      for (int64_t i = key; i < key + count; i++, values += pages.head_dim) {
        if (wanted >> i & 1) block.value_rows[i] = values;
      }
    });
    return block;
  }

  void schedule(int64_t base, KeyMask wanted) const {
    const int64_t dim = pages.head_dim;
    prefetcher.reset(std::min<int64_t>(pages.page_size, kBlockKeys) * dim * sizeof(T));
    for_each_page(base, wanted, [&](int64_t index, int64_t slot, int64_t, int64_t) {
      // In a page longer than a block these are not this block's keys, but all get their turn.
      if (pages.halves == 2) prefetcher.add(pages.keys<T>(row, index, head) + slot * dim);
      prefetcher.add(pages.values<T>(row, index, head) + slot * dim);
    });
  }
};

float* part_of(const AttendCall& call, int64_t part, int64_t query_head) {
  return call.parts + (part * call.pages.query_heads + query_head) * (call.pages.head_dim + 1);
}

// Reports the log-sum-exp of a head's whole output, and takes its sink's share out of it.
void conclude(const AttendCall& call, int64_t token, int64_t head, float lse) {
  if (call.lse.data) call.lse[token][head] = lse;
  if (!call.sinks) return;
  const float kept = 1 / (1 + std::exp(call.sinks[head] - lse));
  float* out = call.out[token] + head * call.pages.head_dim;
  for (int64_t d = 0; d < call.pages.head_dim; d++) out[d] *= kept;
}

// Attends with the queries from `first` on, of those that a span has for one KV head.
template <class T>
void attend_queries(const AttendCall& call, const Work& work, const Span& span, int64_t head,
                    int64_t split, int64_t first) {
  constexpr int kMaxQueries = RunningSoftmax::kMaxQueries;
  const int64_t dim = call.pages.head_dim, group = call.pages.group();
  const int64_t count = std::min<int64_t>(kMaxQueries, span.member_count * group - first);
  auto token_of = [&](int64_t q) { return work.members[span.first_member + (first + q) / group]; };
  auto head_of = [&](int64_t q) { return head * group + (first + q) % group; };

  RunningSoftmax softmax(dim, call.softcap);
  Prefetcher prefetcher;
  BlockReader<T> reader{call.pages, -1, head, prefetcher};
  Sight sights[kMaxQueries];
  int64_t start = span.key_end, end = 0;
  for (int64_t q = 0; q < count; q++) {
    int64_t token = token_of(q);
    softmax.add_query(call.queries[token] + head_of(q) * dim,
                      call.scale * call.pages.unit<T>(0, head));
    sights[q] = sight_of(call, token);
    if (call.tokens.rows[token] < 0) continue;
    start = std::min(start, sights[q].start);
    if (sights[q].end() > end) end = sights[q].end(), reader.row = call.tokens.rows[token];
  }
  start = std::max<int64_t>(start, span.key_start);
  end = std::min<int64_t>(end, span.key_end);

  const int64_t blocks = start < end ? divide_up(end, kBlockKeys) - start / kBlockKeys : 0;
  auto edge = [&](int64_t n) {
    return (start / kBlockKeys + blocks * n / work.splits) * kBlockKeys;
  };
  const int64_t split_start = edge(split), split_end = std::min(end, edge(split + 1));
  const KeyMask opening = keys_between(split_start, start, split_end);
  reader.schedule(split_start, opening);
  while (!prefetcher.is_done()) prefetcher.step();
  alignas(kCacheLine) float block[kBlockKeys * kMaxHeadDim];
  // Widening a block pays only if several tiles of queries read it.
  const bool in_place = count <= RunningSoftmax::kTileRows && PagedBlock<T>::suits(call.pages);
  // Stale lanes are masked, but must not be subnormal, which is slow.
  if (!in_place) std::fill_n(block, kBlockKeys * dim, 0.f);
  for (int64_t base = split_start; base < split_end; base += kBlockKeys) {
    KeyMask seen[kMaxQueries], any = 0, in_span = keys_between(base, start, end);
    for (int64_t q = 0; q < count; q++) any |= seen[q] = sights[q].in_block(base) & in_span;
    if (!any) continue;
    if (base + kBlockKeys < split_end) {
      reader.schedule(base + kBlockKeys, keys_between(base + kBlockKeys, 0, split_end));
    } else if (head + 1 < call.pages.kv_heads) {
      BlockReader<T>{call.pages, reader.row, head + 1, prefetcher}.schedule(split_start, opening);
    }
    if (in_place) {
      const PagedBlock<T> paged = reader.locate(base, any);
      softmax.weigh(paged, seen, prefetcher);
      softmax.mix(paged, seen, prefetcher);
    } else {
      reader.read_keys(base, any, block);
      softmax.weigh(WidenedBlock{block, kBlockKeys}, seen, prefetcher);
      reader.read_values(base, any, block, softmax.stride());
      softmax.mix(WidenedBlock{block, softmax.stride()}, seen, prefetcher);
    }
  }

  auto finish = [&](int64_t q, float* out) {
    const float lse = softmax.finish(q, out), unit = call.pages.unit<T>(1, head);
    for (int64_t d = 0; d < dim && unit != 1; d++) out[d] *= unit;
    return lse;
  };
  for (int64_t q = 0; q < count; q++) {
    int64_t token = token_of(q), query_head = head_of(q);
    if (work.part_count(token) == 1) {
      conclude(call, token, query_head, finish(q, call.out[token] + query_head * dim));
    } else {
      int64_t part = work.first_part(token) + span.level * work.splits + split;
      float* out = part_of(call, part, query_head);
      out[dim] = finish(q, out);
    }
  }
}

void merge_parts(const AttendCall& call, const Work& work, int64_t token) {
  const int64_t dim = call.pages.head_dim;
  const bool is_padding = token >= work.tokens;
  if (!is_padding && work.part_count(token) == 1) return;
  std::fill_n(call.out[token], call.pages.query_heads * dim, 0.f);
  if (is_padding) return;
  const int64_t first = work.first_part(token), end = work.first_part(token + 1);
  for (int64_t head = 0; head < call.pages.query_heads; head++) {
    float peak = std::numeric_limits<float>::lowest(), total = 0;
    for (int64_t i = first; i < end; i++) peak = std::max(peak, part_of(call, i, head)[dim]);
    for (int64_t i = first; i < end; i++) total += std::exp(part_of(call, i, head)[dim] - peak);
    float* out = call.out[token] + head * dim;
    for (int64_t i = first; i < end && total != 0; i++) {
      const float* part = part_of(call, i, head);
      float weight = std::exp(part[dim] - peak) / total;
      for (int64_t d = 0; d < dim; d++) out[d] += weight * part[d];
    }
    conclude(call, token, head, peak + std::log(total));
  }
}

void attend(const AttendCall& call, Worker& worker) {
  const Work work(call.work);
  const int64_t heads = call.pages.kv_heads;
  // The heads of a page lie side by side, so they follow one another.
  worker.for_each(work.span_count * work.splits * heads, [&](int64_t item) {
    const Span& span = work.spans[item / heads / work.splits];
    const int64_t queries = span.member_count * call.pages.group();
    for (int64_t first = 0; first < queries; first += RunningSoftmax::kMaxQueries) {
      with_type(call.pages.dtype, [&]<class T>(T) {
        attend_queries<T>(call, work, span, item % heads, item / heads % work.splits, first);
      });
    }
  });
  if (work.tokens < call.token_count || work.first_part(work.tokens) > work.tokens) {
    worker.for_each(call.token_count, [&](int64_t token) { merge_parts(call, work, token); });
  }
}

}  // namespace

EXPORT_KERNEL(attend, AttendCall);

}  // namespace headrace
