// Norms and rotates queries and keys in place, and writes keys and values to their slots.
#include "norm.h"
#include "pages.h"

namespace headrace {

struct StoreKvCall {
  Pages pages;
  Tokens tokens;
  Rows<float> qkv;
  int64_t token_count;
  Rows<const float> angles;
  int64_t positions, rotated;  // the shape of `angles`; 0 without RoPE
  Norm query_norm, key_norm;
};

static void norm_and_rotate(const StoreKvCall& call, float* head, const Norm& norm, int64_t token) {
  const int64_t dim = call.pages.head_dim, half = call.rotated / 2;
  if (norm.weight) {
    Normalized x(head, dim, norm);
    for (int64_t i = 0; i < dim; i += kLanes) store(head + i, x.at(i), dim - i);
  }
  if (half == 0) return;
  // Drafts may run past the end of the context; what they yield is dropped.
  int64_t position = std::clamp<int64_t>(call.tokens.positions[token], 0, call.positions - 1);
  const float* angles = call.angles[position];
  for (int64_t i = 0; i < half; i += kLanes) {
    int64_t available = half - i;
    Floats cos = load(angles + i, available), sin = load(angles + half + i, available);
    Floats low = load(head + i, available), high = load(head + half + i, available);
    store(head + i, low * cos - high * sin, available);
    store(head + half + i, high * cos + low * sin, available);
  }
}

template <class T>
static void store_head(const StoreKvCall& call, int64_t token, int64_t head) {
  const Pages& pages = call.pages;
  const int64_t dim = pages.head_dim, page_size = pages.page_size, row = call.tokens.rows[token];
  if (row < 0) return;
  float* queries = call.qkv[token] + head * pages.group() * dim;
  float* key = call.qkv[token] + (pages.query_heads + head) * dim;
  const float* value = key + pages.kv_heads * dim;
  for (int64_t i = 0; i < pages.group(); i++) {
    norm_and_rotate(call, queries + i * dim, call.query_norm, token);
  }
  norm_and_rotate(call, key, call.key_norm, token);

  const int64_t place = call.tokens.places[token];
  T* key_slot = pages.keys<T>(row, place / page_size, head) + place % page_size;
  T* value_slot = pages.values<T>(row, place / page_size, head) + place % page_size * dim;
  T narrowed[kMaxHeadDim];
  for (int64_t i = 0; i < dim; i += kLanes) {
    store(narrowed + i, load(key + i, dim - i) / pages.unit<T>(0, head));
    store(value_slot + i, load(value + i, dim - i) / pages.unit<T>(1, head), dim - i);
  }
  for (int64_t i = 0; i < dim; i++) key_slot[i * page_size] = narrowed[i];
}

static void store_kv(const StoreKvCall& call, Worker& worker) {
  if (call.pages.kv_heads == 0) {
    worker.for_each(call.token_count, [&](int64_t token) {
      for (int64_t head = 0; head < call.pages.query_heads; head++) {
        norm_and_rotate(call, call.qkv[token] + head * call.pages.head_dim, call.query_norm, token);
      }
    });
    return;
  }
  // Head by head, because the keys of neighbouring tokens share cache lines.
  with_type(call.pages.dtype, [&]<class T>(T) {
    worker.for_each(call.pages.kv_heads * call.token_count, [&](int64_t item) {
      store_head<T>(call, item % call.token_count, item / call.token_count);
    });
  });
}
EXPORT_KERNEL(store_kv, StoreKvCall);

}  // namespace headrace
