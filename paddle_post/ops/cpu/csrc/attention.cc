// Tiled attention over a forest. Query i sees key j when first_queries[j] <= i < start_rows[j] and
// query_depths[i] - depths[j] < window. Where every token has a query, first_queries[j] is j.
//
// A tile is kTile queries of all the heads that share one key-value head. It gathers just the keys that one of its
// queries sees, kBlock at a time. Scores are held as [key][column], a column being one query of one head, so that
// the softmax runs across vector lanes and never within one vector.
#include <numeric>

#include "amx.h"
#include "small_products.h"

namespace {

constexpr i64 kTile = 32;
constexpr i64 kBlock = 96;
static_assert(kTile % kStrip == 0);

// With `in_amx` the operands are rounded to bfloat16, as in FlashAttention. The softmax and the sums stay in floats.
auto multiplication(bool in_amx) -> decltype(&multiply_floats) {
#if AMX
  if (in_amx)
    return [](const float* a, i64, i64 a_step, const float* b, float* c, i64 rows, i64 width, i64 depth, bool add) {
      const bool by_rows = a_step == 1;
      const Matrix left{a, nullptr, nullptr, kFloat32, by_rows ? rows : depth, by_rows ? depth : rows, 0};
      const Matrix right{b, nullptr, nullptr, kFloat32, depth, width, 0};
      multiply_in_amx_on_one_thread({left, by_rows}, {right, false}, depth, {c, width, rows, width, add, false});
    };
#endif
  return multiply_floats;
}

struct Shape {
  const std::int32_t *first_queries, *start_rows, *depths, *query_depths;  // without a window there are no depths
  i64 window, tokens, key_count, heads, kv_heads, dim, value_dim;  // `tokens` counts the queries

  i64 tiles() const { return (tokens + kTile - 1) / kTile; }
  i64 columns() const { return heads / kv_heads * kTile; }
  float scale() const { return 1 / std::sqrt(double(dim)); }

  // How many keys lie before the end of that many tiles.
  i64 keys_within(i64 tiles) const {
    return std::lower_bound(first_queries, first_queries + key_count, std::min(tokens, tiles * kTile)) - first_queries;
  }

  // body(tile, the keys that any of its queries sees) for the tiles from `begin` to `end`
  template <class Body>
  void each_key_list(i64 begin, i64 end, Body body) const {
    std::vector<std::int32_t> open, near;  // the keys whose subtrees reach the tile, and those within its windows
    for (i64 tile = begin, next = 0; tile < end; ++tile) {
      const i64 first = tile * kTile, count = std::min(tokens - first, kTile);
      for (const i64 stop = keys_within(tile + 1); next < stop; ++next)
        if (first_queries[next] < start_rows[next]) open.push_back(next);
      open.erase(std::remove_if(open.begin(), open.end(), [&](i64 key) { return start_rows[key] <= first; }), open.end());
      if (!depths) {
        body(tile, open);
        continue;
      }
      std::int32_t shallowest[kTile];  // the least depth among the tile's queries up to each one
      std::partial_sum(query_depths + first, query_depths + first + count, shallowest,
                       [](auto a, auto b) { return std::min(a, b); });
      near.clear();
      for (std::int32_t key : open)
        if (shallowest[std::min(start_rows[key] - first, count) - 1] - depths[key] < window) near.push_back(key);
      body(tile, near);
    }
  }
};

struct Tile : Shape {
  i64 kv_head, first;

  // body(column, index of that query and head)
  template <class Body>
  void each_query(Body body) const {
    const i64 group = heads / kv_heads;
    for (i64 head = 0; head < group; ++head)
      for (i64 row = first; row < std::min(tokens, first + kTile); ++row)
        body(head * kTile + row - first, row * heads + kv_head * group + head);
  }

  // body(first column, index of the first query and head, queries) for each head
  template <class Body>
  void each_head(Body body) const {
    const i64 group = heads / kv_heads;
    for (i64 head = 0; head < group; ++head)
      body(head * kTile, first * heads + kv_head * group + head, std::min(tokens - first, kTile));
  }

  // In the four functions below, `size` is the width of a head: `dim` or `value_dim`.
  void read_columns(const float* from, i64 size, float factor, float* to) const {
    if (first + kTile > tokens) std::fill_n(to, size * columns(), 0.f);
    each_head([&](i64 column, i64 query, i64 count) {
      transpose(from + query * size, heads * size, to + column, columns(), count, size, factor);
    });
  }

  void write_columns(const float* from, i64 size, float factor, float* to) const {
    each_head([&](i64 column, i64 query, i64 count) {
      transpose(from + column, columns(), to + query * size, heads * size, size, count, factor);
    });
  }

  void read_rows(const float* from, i64 size, float factor, float* to) const {
    const i64 width = round_up(size, kStrip);
    if (first + kTile > tokens) std::fill_n(to, columns() * width, 0.f);
    each_query([&](i64 column, i64 query) {
      const float* row = from + query * size;
      each_vector(size, VECTOR_BODY(d, n) { store(to + column * width + d, load(row + d, n) * factor, n); });
    });
  }

  void gather(const float* from, i64 size, const std::int32_t* keys, i64 count, float* to) const {
    for (i64 j = 0; j < count; ++j) {
      const float* row = from + (keys[j] * kv_heads + kv_head) * size;
      each_vector(size, VECTOR_BODY(d, n) { store(to + j * size + d, load(row + d, n), n); });
    }
  }

  void hide_unseen(const std::int32_t* keys, i64 count, float* scores) const {
    const i64 width = columns();
    IntVec lanes{}, tile_depths[kTile / kLanes] = {};
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    std::int32_t deepest = 0;
    if (depths) {
      const i64 queries = std::min(tokens - first, kTile);
      std::memcpy(tile_depths, query_depths + first, queries * sizeof(*depths));
      deepest = *std::max_element(query_depths + first, query_depths + first + queries);
    }
    for (i64 j = 0; j < count; ++j) {
      const i64 from = std::max<i64>(first_queries[keys[j]] - first, 0), to = std::min(start_rows[keys[j]] - first, kTile);
      const std::int32_t too_deep = depths ? depths[keys[j]] + window : 1;
      if (from == 0 && to == kTile && deepest < too_deep) continue;
      for (i64 x = 0; x < kTile; x += kLanes) {
        const IntVec seen =
            (lanes + int(x) >= int(from)) & (lanes + int(x) < int(to)) & (tile_depths[x / kLanes] < too_deep);
        for (float* at = scores + j * width + x; at < scores + (j + 1) * width; at += kTile)
          store(at, seen ? load(at) : splat(-INFINITY));
      }
    }
  }
};

// Consecutive tiles of one key-value head.
struct Run {
  i64 kv_head, begin, end;
};

// Cut all heads' tiles into `parts` lists of about equal work. The cut depends on the input alone.
std::vector<std::vector<Run>> divide(const Shape& shape, i64 parts) {
  std::vector<i64> costs(shape.tiles());
  i64 total = 0;
  shape.each_key_list(0, shape.tiles(), [&](i64 tile, const auto& keys) {
    costs[tile] = keys.size() + kTile;  // a tile's own copying costs about as much as kTile keys
    total += costs[tile] * shape.kv_heads;
  });
  std::vector<std::vector<Run>> lists(parts);
  i64 done = 0;
  for (i64 head = 0; head < shape.kv_heads; ++head)
    for (i64 tile = 0; tile < shape.tiles(); done += costs[tile++]) {
      auto& list = lists[done * parts / total];
      if (list.empty() || list.back().kv_head != head) list.push_back({head, tile, tile});
      list.back().end = tile + 1;
    }
  return lists;
}

// body(tile, the keys that it sees)
template <class Body>
void each_tile(const Shape& shape, const Run& run, Body body) {
  shape.each_key_list(run.begin, run.end,
                      [&](i64 tile, const auto& keys) { body(Tile{shape, run.kv_head, tile * kTile}, keys); });
}

}  // namespace

// q is [tokens][heads][dim], k [keys][kv_heads][dim], v [keys][kv_heads][value_dim], out [tokens][heads][value_dim]
// and log_totals [tokens][heads]. `sinks` is [heads] or null, and a `soft_cap` of 0 means that there is none.
EXPORT void attention_forward(const float* q, const float* k, const float* v, float* out, float* log_totals,
                              const float* sinks, const void* given, double soft_cap, i64 in_amx) {
  const Shape shape = *static_cast<const Shape*>(given);
  const i64 dim = shape.dim, value_dim = shape.value_dim;
  const auto multiply = multiplication(in_amx);
  const i64 width = shape.columns();
  const auto lists = divide(shape, 4 * thread_count);
  parallel_for(lists.size(), [&](i64 part) {
    if (lists[part].empty()) return;
    Buffer queries(dim * width), sums(value_dim * width), scores(kBlock * width);
    Buffer block(kBlock * std::max(dim, value_dim)), maximum(width), total(width);
    for (const Run& run : lists[part])
      each_tile(shape, run, [&](const Tile& tile, const std::vector<std::int32_t>& keys) {
        tile.read_columns(q, dim, shape.scale(), queries);
        std::fill_n(&sums[0], value_dim * width, 0.f);
        std::fill_n(&total[0], width, 0.f);
        std::fill_n(&maximum[0], width, -1e30f);  // finite: a query may see no key of the first blocks
        if (sinks) tile.each_query([&](i64 column, i64 query) { maximum[column] = sinks[query % shape.heads], total[column] = 1; });
        for (i64 at = 0; at < i64(keys.size()); at += kBlock) {
          const i64 count = std::min<i64>(kBlock, keys.size() - at);
          tile.gather(k, dim, &keys[at], count, block);
          multiply(block, dim, 1, queries, scores, count, width, dim, false);
          if (soft_cap) apply_soft_cap(scores, count * width, soft_cap);
          tile.hide_unseen(&keys[at], count, scores);
          for (i64 x = 0; x < width; x += kLanes) {
            float *column = scores + x, *weighted = sums + x;
            Vec top = load(maximum + x), sum{};
            for (i64 j = 0; j < count; ++j) top = larger(top, load(column + j * width));
            for (i64 j = 0; j < count; ++j) {
              const Vec weight = exp_lanes(load(column + j * width) - top);
              store(column + j * width, weight);
              sum += weight;
            }
            const Vec shrink = exp_lanes(load(maximum + x) - top);
            for (i64 d = 0; at > 0 && d < value_dim; ++d)
              store(weighted + d * width, load(weighted + d * width) * shrink);
            store(total + x, load(total + x) * shrink + sum);
            store(maximum + x, top);
          }
          tile.gather(v, value_dim, &keys[at], count, block);
          multiply(block, 1, value_dim, scores, sums, value_dim, width, count, true);
        }
        for (i64 x = 0; x < width; x += kLanes) {
          const Vec share = 1.f / load(total + x);
          for (float* at = sums + x; at < sums + value_dim * width; at += width) store(at, load(at) * share);
        }
        tile.write_columns(sums, value_dim, 1, out);
        tile.each_query([&](i64 column, i64 query) { log_totals[query] = maximum[column] + std::log(total[column]); });
      });
  });
}

// `dlog_totals`, if given, gets the gradient that a sink's gradient follows from: minus the dot product of out and dout.
EXPORT void attention_backward(const float* q, const float* k, const float* v, const float* out, const float* log_totals,
                               const float* dout, float* dq, float* dk, float* dv, float* dlog_totals,
                               const void* given, double soft_cap, i64 in_amx) {
  const Shape shape = *static_cast<const Shape*>(given);
  const i64 dim = shape.dim, value_dim = shape.value_dim;
  const auto multiply = multiplication(in_amx);
  const i64 width = shape.columns(), both = dim + value_dim, widest = round_up(std::max(dim, value_dim), kStrip);
  const i64 kv_heads = shape.kv_heads;
  const float inverse_cap = soft_cap ? 1 / soft_cap : 0;
  const auto lists = divide(shape, thread_count);
  // Each run sums its keys' gradients separately, as [key][dk, dv]. They are added in a fixed order, so results repeat.
  std::vector<std::vector<std::vector<float>>> partial(lists.size());
  parallel_for(lists.size(), [&](i64 part) {
    if (lists[part].empty()) return;
    Buffer queries(dim * width), query_rows(width * widest), grads(value_dim * width), grad_rows(width * widest);
    Buffer weights(kBlock * width), dscores(kBlock * width), dqueries(dim * width), shift(width), along_out(width);
    Buffer key_block(kBlock * dim), value_block(kBlock * value_dim), dblock(kBlock * widest);
    for (const Run& run : lists[part]) {
      float* key_grads = partial[part].emplace_back(shape.keys_within(run.end) * both).data();
      each_tile(shape, run, [&](const Tile& tile, const std::vector<std::int32_t>& keys) {
        tile.read_columns(q, dim, shape.scale(), queries);
        tile.read_rows(q, dim, shape.scale(), query_rows);
        tile.read_columns(dout, value_dim, 1, grads);
        tile.read_rows(dout, value_dim, 1, grad_rows);
        tile.each_query([&](i64 column, i64 query) {
          Vec dot{};
          const float *result = out + query * value_dim, *grad = dout + query * value_dim;
          each_vector(value_dim, VECTOR_BODY(d, n) { dot += load(result + d, n) * load(grad + d, n); });
          along_out[column] = sum_lanes(dot);
          if (dlog_totals) dlog_totals[query] = -along_out[column];
          shift[column] = log_totals[query];
        });
        for (i64 at = 0; at < i64(keys.size()); at += kBlock) {
          const i64 count = std::min<i64>(kBlock, keys.size() - at);
          tile.gather(k, dim, &keys[at], count, key_block);
          tile.gather(v, value_dim, &keys[at], count, value_block);
          multiply(key_block, dim, 1, queries, weights, count, width, dim, false);
          multiply(value_block, value_dim, 1, grads, dscores, count, width, value_dim, false);
          if (soft_cap) apply_soft_cap(weights, count * width, soft_cap);
          tile.hide_unseen(&keys[at], count, weights);
          for (i64 j = 0; j < count; ++j) {
            float *weight_row = weights + j * width, *dscore_row = dscores + j * width;
            for (i64 x = 0; x < width; x += kLanes) {
              const Vec score = load(weight_row + x), weight = exp_lanes(score - load(shift + x));
              const Vec dscore = weight * (load(dscore_row + x) - load(along_out + x));
              store(weight_row + x, weight);
              store(dscore_row + x, inverse_cap ? dscore * soft_cap_derivative(score, inverse_cap) : dscore);
            }
          }
          multiply(key_block, 1, dim, dscores, dqueries, dim, width, count, at > 0);
          for (i64 is_value : {0, 1}) {
            const i64 size = is_value ? value_dim : dim, padded = round_up(size, kStrip);
            multiply(is_value ? weights : dscores, width, 1, is_value ? grad_rows : query_rows, dblock, count, padded,
                     width, false);
            for (i64 j = 0; j < count; ++j) {
              float *to = key_grads + keys[at + j] * both + is_value * dim, *from = dblock + j * padded;
              each_vector(size, VECTOR_BODY(d, n) { store(to + d, load(to + d, n) + load(from + d, n), n); });
            }
          }
        }
        tile.write_columns(dqueries, dim, shape.scale(), dq);
      });
    }
  });
  parallel_blocks(shape.key_count, 128, [&](i64 begin, i64 end) {
    std::fill(dk + begin * kv_heads * dim, dk + end * kv_heads * dim, 0.f);
    std::fill(dv + begin * kv_heads * value_dim, dv + end * kv_heads * value_dim, 0.f);
    for (size_t part = 0; part < lists.size(); ++part)
      for (size_t i = 0; i < lists[part].size(); ++i) {
        const Run& run = lists[part][i];
        for (i64 key = begin, stop = std::min(end, shape.keys_within(run.end)); key < stop; ++key) {
          const float* from = partial[part][i].data() + key * both;
          const i64 to = key * kv_heads + run.kv_head;
          for (i64 d = 0; d < dim; ++d) dk[to * dim + d] += from[d];
          for (i64 d = 0; d < value_dim; ++d) dv[to * value_dim + d] += from[dim + d];
        }
      }
  });
}
