// Attention of one new token a row over cached keys. These lie in pages, and a run of pages that several rows share is
// read once for all of them.
//
// A page holds kPage tokens: its keys as [head][dim][token], so that a query meets them all in one vector, and its
// values as [head][token][dim]. Either may be in bfloat16.
#include "matrix.h"

namespace {

constexpr i64 kPage = 16, kBlock = 4 * kPage;
constexpr int kVectors = kLanes == 16 ? 4 : 2;  // for each of up to four queries, in registers
constexpr i64 kRowsATask = 16;

// A row of `Segments.table`.
struct Segment {
  i64 first_row, end_row, first_position, length, first_page, level;
};

struct Query {
  const float* q;
  float* sums;  // of values, each times exp(score - top)
  i64 first_seen;  // position
  float top, total;
};

template <class T>
struct Block {
  const T *keys[kBlock / kPage], *values[kBlock / kPage];
  i64 first_position, count, dim;
};

template <int Count, int Vectors, class T>
INLINE void add_values(const Block<T>& block, Query* queries, float (*weights)[kBlock], const float* shrink, i64 d, i64 n) {
  Vec sums[Count][Vectors];
  UNROLLED for (int c = 0; c < Count; ++c)
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[c][v] = load(queries[c].sums + d + v * kLanes, n) * shrink[c];
  for (i64 key = 0; key < block.count; ++key) {
    const T* row = block.values[key / kPage] + key % kPage * block.dim + d;
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Vec value = load(row + v * kLanes, n);
      UNROLLED for (int c = 0; c < Count; ++c) sums[c][v] += weights[c][key] * value;
    }
  }
  UNROLLED for (int c = 0; c < Count; ++c)
    UNROLLED for (int v = 0; v < Vectors; ++v) store(queries[c].sums + d + v * kLanes, sums[c][v], n);
}

template <int Count, class T>
void attend(const Block<T>& block, Query* queries, float scale) {
  alignas(64) float weights[Count][kBlock];
  IntVec lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  const i64 width = round_up(block.count, kVectors * kLanes);
  for (i64 first = 0; first < width; first += kVectors * kLanes) {
    Vec scores[Count][kVectors] = {};
    for (i64 d = 0; d < block.dim; ++d)
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const i64 key = first + v * kLanes, at = d * kPage + key % kPage;
        __builtin_prefetch(block.values[key / kPage] + at);
        const Vec keys = load(block.keys[key / kPage] + at);
        UNROLLED for (int c = 0; c < Count; ++c) scores[c][v] += queries[c].q[d] * keys;
      }
    UNROLLED for (int c = 0; c < Count; ++c)
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const IntVec key = lanes + int(first + v * kLanes);
        const IntVec seen = (key < int(block.count)) & (key >= int(queries[c].first_seen - block.first_position));
        store(weights[c] + first + v * kLanes, seen ? scores[c][v] * scale : splat(-INFINITY));
      }
  }
  float shrink[Count];
  for (int c = 0; c < Count; ++c) {
    Vec tops = splat(queries[c].top), total{};
    for (i64 key = 0; key < width; key += kLanes) tops = larger(tops, load(weights[c] + key));
    const float top = largest_lane(tops);
    for (i64 key = 0; key < width; key += kLanes) {
      const Vec weight = exp_lanes(load(weights[c] + key) - top);
      store(weights[c] + key, weight), total += weight;
    }
    shrink[c] = exp_lanes(splat(queries[c].top - top))[0];
    queries[c].total = queries[c].total * shrink[c] + sum_lanes(total), queries[c].top = top;
  }
  i64 d = 0;
  for (; d + kVectors * kLanes <= block.dim; d += kVectors * kLanes) add_values<Count, kVectors>(block, queries, weights, shrink, d, kLanes);
  each_vector(block.dim - d, VECTOR_BODY(i, n) { add_values<Count, 1>(block, queries, weights, shrink, d + i, n); });
}

template <class T>
void attend_all(const float* q, const T* keys, const T* values, const Segment* segments, i64 segment_count,
                const std::int32_t* pages, const i64* positions, i64 window, float* out, i64 rows, i64 heads,
                i64 kv_heads, i64 dim) {
  const i64 group = heads / kv_heads;
  const float scale = 1 / std::sqrt(double(dim));
  parallel_for((rows + kRowsATask - 1) / kRowsATask * kv_heads, [&](i64 task) {
    const i64 head = task % kv_heads, begin = task / kv_heads * kRowsATask, end = std::min(rows, begin + kRowsATask);
    std::vector<Query> queries;
    for (i64 row = begin; row < end; ++row)
      for (i64 at = (row * heads + head * group) * dim, i = 0; i < group; ++i, at += dim) {
        std::fill_n(out + at, dim, 0.f);
        queries.push_back({q + at, out + at, window ? positions[row] - window + 1 : 0, -1e30f, 0});
      }
    for (const Segment* own = segments; own < segments + segment_count; ++own) {
      const i64 from = (std::max(own->first_row, begin) - begin) * group, to = (std::min(own->end_row, end) - begin) * group;
      for (i64 first = 0; from < to && first < own->length; first += kBlock) {
        Block<T> block{{}, {}, own->first_position + first, std::min(kBlock, own->length - first), dim};
        for (i64 i = 0; i < kBlock / kPage; ++i) {
          const i64 page = pages[own->first_page + (first + std::min(i * kPage, block.count - 1)) / kPage];
          block.keys[i] = keys + (page * kv_heads + head) * kPage * dim;
          block.values[i] = values + (page * kv_heads + head) * kPage * dim;
        }
        for (i64 at = from; at < to; at += 4) {
          const i64 count = std::min<i64>(4, to - at);
          const auto sees = [&](const Query& query) { return query.first_seen < block.first_position + block.count; };
          if (std::any_of(&queries[at], &queries[at] + count, sees))
            (count == 4 ? attend<4, T> : count == 3 ? attend<3, T> : count == 2 ? attend<2, T> : attend<1, T>)(block, &queries[at], scale);
        }
      }
    }
    for (const Query& query : queries)
      for (i64 d = 0; d < dim; ++d) query.sums[d] /= query.total;
  });
}

template <class T>
void write_all(const float* k, const float* v, const std::int32_t* slots, T* keys, T* values, i64 tokens, i64 heads, i64 dim) {
  parallel_blocks(tokens, 32, [=](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token)
      for (i64 head = 0; head < heads; ++head) {
        const i64 from = (token * heads + head) * dim, page = (slots[token] / kPage * heads + head) * kPage * dim;
        const i64 slot = slots[token] % kPage;
        each_vector(dim, VECTOR_BODY(d, n) {
          T key[kLanes];
          store(key, load(k + from + d, n));
          for (i64 i = 0; i < n; ++i) keys[page + (d + i) * kPage + slot] = key[i];
          store(values + page + slot * dim + d, load(v + from + d, n), n);
        });
      }
  });
}

using Low = std::uint16_t;

}  // namespace

// k and v are [tokens][heads][dim]. A slot is a page's number times kPage, plus a place in it.
EXPORT void cache_write(const float* k, const float* v, const std::int32_t* slots, void* keys, void* values,
                        i64 is_bfloat16, i64 tokens, i64 heads, i64 dim) {
  is_bfloat16 ? write_all(k, v, slots, (Low*)keys, (Low*)values, tokens, heads, dim)
              : write_all(k, v, slots, (float*)keys, (float*)values, tokens, heads, dim);
}

// A `window` of 0 is none.
EXPORT void cache_attention(const float* q, const void* keys, const void* values, i64 is_bfloat16,
                            const Segment* segments, i64 segment_count, const std::int32_t* pages, const i64* positions,
                            i64 window, float* out, i64 rows, i64 heads, i64 dim, i64 kv_heads) {
  const auto run = [&](auto* type) {
    attend_all(q, decltype(type)(keys), decltype(type)(values), segments, segment_count, pages, positions, window, out, rows,
               heads, kv_heads, dim);
  };
  is_bfloat16 ? run(static_cast<const Low*>(nullptr)) : run(static_cast<const float*>(nullptr));
}
