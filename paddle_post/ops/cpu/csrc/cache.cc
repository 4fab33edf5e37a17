// Attention of one new token per row over cached keys. These lie in pages, and a run of pages that several rows share
// is read once for all of them.
//
// A page holds kPage tokens: its keys as [head][dim][token], so that a query meets them all in one vector, and its
// values as [head][token][dim]. Either may be in bfloat16. In a latent cache the values also serve as the first part of
// the keys.
#include "matrix.h"

namespace {

constexpr i64 kPage = 16, kBlock = 4 * kPage;
constexpr int kVectors = kLanes == 16 ? 4 : 2;  // for each of up to four queries, in registers
constexpr i64 kLevels = 3;  // the most segments that a row reads
constexpr i64 kRowsATask = 16, kLatentHeadsATask = 4;

// A row of `Segments.table`.
struct Segment {
  std::int32_t first_row, end_row, first_position, length, first_page, level;
};

struct Query {
  const float* q;
  float* sums;  // of values, each times exp(score - top)
  i64 first_seen;  // position
  float top, total;
};

struct Sizes {
  i64 rows, heads, kv_heads, query_dim, key_dim, value_dim;
};

template <class T>
struct Block {
  const T *keys[kBlock / kPage], *values[kBlock / kPage];
  i64 first_position, count, key_dim, value_dim, latent_dim;
  i64 first_query, end_query;  // of those that read it
};

// The products of each query's first numbers with the values, for `width` keys. Those past the block's end are ignored.
template <int Count, class T>
INLINE void latent_scores(const Block<T>& block, const Query* queries, i64 width, float (*scores)[kBlock]) {
  for (i64 key = 0; key < width; key += kVectors) {
    Vec sums[Count][kVectors] = {};
    const T* rows = block.values[key / kPage] + key % kPage * block.value_dim;
    each_vector(key < block.count ? block.latent_dim : 0, VECTOR_BODY(d, n) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Vec value = load(rows + v * block.value_dim + d, n);
        UNROLLED for (int c = 0; c < Count; ++c) sums[c][v] += load(queries[c].q + d, n) * value;
      }
    });
    UNROLLED for (int c = 0; c < Count; ++c)
      UNROLLED for (int v = 0; v < kVectors; ++v) scores[c][key + v] = sum_lanes(sums[c][v]);
  }
}

template <int Count, int Vectors, class T>
INLINE void add_values(const Block<T>& block, const Block<T>& next, Query* queries, float (*weights)[kBlock], const float* shrink, i64 d, i64 n) {
  Vec sums[Count][Vectors];
  UNROLLED for (int c = 0; c < Count; ++c)
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[c][v] = load(queries[c].sums + d + v * kLanes, n) * shrink[c];
  for (i64 key = 0; key < block.count; ++key) {
    const T* row = block.values[key / kPage] + key % kPage * block.value_dim + d;
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(next.values[key / kPage] + key % kPage * block.value_dim + d + v * kLanes);
      const Vec value = load(row + v * kLanes, n);
      UNROLLED for (int c = 0; c < Count; ++c) sums[c][v] += weights[c][key] * value;
    }
  }
  UNROLLED for (int c = 0; c < Count; ++c)
    UNROLLED for (int v = 0; v < Vectors; ++v) store(queries[c].sums + d + v * kLanes, sums[c][v], n);
}

// Pages lie scattered in memory, so those of the `next` block are fetched meanwhile.
template <int Count, class T>
void attend(const Block<T>& block, const Block<T>& next, Query* queries, float scale, float soft_cap) {
  alignas(64) float weights[Count][kBlock];
  IntVec lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  const i64 width = round_up(block.count, kVectors * kLanes);
  if (block.latent_dim) latent_scores<Count>(block, queries, width, weights);
  for (i64 first = 0; first < width; first += kVectors * kLanes) {
    Vec scores[Count][kVectors];
    UNROLLED for (int c = 0; c < Count; ++c)
      UNROLLED for (int v = 0; v < kVectors; ++v) scores[c][v] = block.latent_dim ? load(weights[c] + first + v * kLanes) : Vec{};
    for (i64 d = 0; d < block.key_dim; ++d)
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const i64 key = first + v * kLanes, at = d * kPage + key % kPage;
        __builtin_prefetch(next.keys[key / kPage] + at);
        const Vec keys = load(block.keys[key / kPage] + at);
        UNROLLED for (int c = 0; c < Count; ++c) scores[c][v] += queries[c].q[block.latent_dim + d] * keys;
      }
    UNROLLED for (int c = 0; c < Count; ++c)
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const IntVec key = lanes + int(first + v * kLanes);
        const IntVec seen = (key < int(block.count)) & (key >= int(queries[c].first_seen - block.first_position));
        const Vec score = soft_cap ? soft_capped(scores[c][v] * scale, soft_cap) : scores[c][v] * scale;
        store(weights[c] + first + v * kLanes, seen ? score : splat(-INFINITY));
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
  for (; d + kVectors * kLanes <= block.value_dim; d += kVectors * kLanes) add_values<Count, kVectors>(block, next, queries, weights, shrink, d, kLanes);
  each_vector(block.value_dim - d, VECTOR_BODY(i, n) { add_values<Count, 1>(block, next, queries, weights, shrink, d + i, n); });
}

template <class T>
void attend_all(const float* q, const T* keys, const T* values, const Segment* segments, i64 segment_count,
                const std::int32_t* pages, const std::int32_t* positions, i64 window, float scale, const float* sinks,
                float soft_cap, float* out, Sizes sizes) {
  const i64 rows = sizes.rows, heads = sizes.heads, kv_heads = sizes.kv_heads, key_dim = sizes.key_dim, value_dim = sizes.value_dim;
  const i64 latent_dim = sizes.query_dim - key_dim;
  // A latent has one head, so the threads divide the queries' heads among them.
  const i64 group = latent_dim && heads % kLatentHeadsATask == 0 ? kLatentHeadsATask : heads / kv_heads, groups = heads / group;
  parallel_for((rows + kRowsATask - 1) / kRowsATask * groups, [&](i64 task) {
    const i64 first_head = task % groups * group, head = first_head / (heads / kv_heads);
    const i64 begin = task / groups * kRowsATask, end = std::min(rows, begin + kRowsATask);
    static thread_local std::vector<Query> queries;
    static thread_local std::vector<Block<T>> blocks;
    queries.clear(), blocks.clear();
    for (i64 row = begin; row < end; ++row)
      for (i64 at = row * heads + first_head, i = 0; i < group; ++i, ++at) {
        std::fill_n(out + at * value_dim, value_dim, 0.f);
        queries.push_back({q + at * sizes.query_dim, out + at * value_dim, window ? positions[row] - window + 1 : 0, -1e30f, 0});
        if (sinks) queries.back().top = sinks[first_head + i], queries.back().total = 1;
      }
    for (const Segment* segment = segments; segment < segments + segment_count; ++segment) {
      const i64 from = (std::max<i64>(segment->first_row, begin) - begin) * group, to = (std::min<i64>(segment->end_row, end) - begin) * group;
      for (i64 first = 0; from < to && first < segment->length; first += kBlock) {
        Block<T> block{{}, {}, segment->first_position + first, std::min(kBlock, segment->length - first), key_dim, value_dim, latent_dim, from, to};
        for (i64 i = 0; i < kBlock / kPage; ++i) {
          const i64 page = pages[segment->first_page + (first + std::min(i * kPage, block.count - 1)) / kPage];
          block.keys[i] = keys + (page * kv_heads + head) * kPage * key_dim;
          block.values[i] = values + (page * kv_heads + head) * kPage * value_dim;
        }
        blocks.push_back(block);
      }
    }
    for (const Block<T>& block : blocks)
      for (i64 at = block.first_query; at < block.end_query; at += 4) {
        const i64 count = std::min<i64>(4, block.end_query - at);
        const auto sees = [&](const Query& query) { return query.first_seen < block.first_position + block.count; };
        const auto kernel = count == 4 ? attend<4, T> : count == 3 ? attend<3, T> : count == 2 ? attend<2, T> : attend<1, T>;
        if (std::any_of(&queries[at], &queries[at] + count, sees))
          kernel(block, (&block)[&block != &blocks.back()], &queries[at], scale, soft_cap);
      }
    for (const Query query : queries)
      if (query.total != 0) each_vector(value_dim, VECTOR_BODY(d, n) { store(query.sums + d, load(query.sums + d, n) / query.total, n); });
  });
}

template <class T>
void write_all(const float* k, const float* v, const std::int32_t* slots, T* keys, T* values, i64 tokens, i64 heads,
               i64 key_dim, i64 value_dim) {
  parallel_blocks(tokens, 4, [=](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token)
      for (i64 head = 0; head < heads && slots[token] >= 0; ++head) {
        const i64 from = token * heads + head, page = (slots[token] / kPage * heads + head) * kPage;
        const i64 slot = slots[token] % kPage;
        each_vector(key_dim, VECTOR_BODY(d, n) {
          T key[kLanes];
          store(key, load(k + from * key_dim + d, n));
          for (i64 i = 0; i < n; ++i) keys[page * key_dim + (d + i) * kPage + slot] = key[i];
        });
        each_vector(value_dim, VECTOR_BODY(d, n) {
          store(values + (page + slot) * value_dim + d, load(v + from * value_dim + d, n), n);
        });
      }
  });
}

using Low = std::uint16_t;

}  // namespace

// k and v are [tokens][heads][dim]. A slot is a page's number times kPage, plus a place in it, or -1 for padding.
EXPORT void cache_write(const float* k, const float* v, const std::int32_t* slots, void* keys, void* values,
                        i64 is_bfloat16, i64 tokens, i64 heads, i64 key_dim, i64 value_dim) {
  is_bfloat16 ? write_all(k, v, slots, (Low*)keys, (Low*)values, tokens, heads, key_dim, value_dim)
              : write_all(k, v, slots, (float*)keys, (float*)values, tokens, heads, key_dim, value_dim);
}

// `schedule` is from the function of that name in cache.py. A `window` or a `soft_cap` of 0 means that there is none.
// `sinks` may be null.
EXPORT void cache_attention(const float* q, const void* keys, const void* values, i64 is_bfloat16,
                            const std::int32_t* schedule, i64 window, double scale, const float* sinks, double soft_cap,
                            float* out, i64 rows, i64 heads, i64 kv_heads, i64 query_dim, i64 key_dim, i64 value_dim) {
  const auto* segments = reinterpret_cast<const Segment*>(schedule + 1 + rows);
  const auto* pages = reinterpret_cast<const std::int32_t*>(segments + kLevels * rows);
  const auto run = [&](auto* type) {
    attend_all(q, decltype(type)(keys), decltype(type)(values), segments, schedule[0], pages, schedule + 1, window, scale,
               sinks, soft_cap, out, {rows, heads, kv_heads, query_dim, key_dim, value_dim});
  };
  is_bfloat16 ? run(static_cast<const Low*>(nullptr)) : run(static_cast<const float*>(nullptr));
}
