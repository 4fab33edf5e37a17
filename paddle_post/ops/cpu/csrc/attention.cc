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

INLINE i64 padded(i64 size) { return round_up(size, kStrip); }

// Every `Arithmetic` but kSingle takes q, k and v in bfloat16. Pairs and
// AMX round the weights too, as FlashAttention does. The softmax and the sums stay in floats.
// `depth` counts numbers, where `multiply_words` counts words.
template <bool Pairs>
void multiply([[maybe_unused]] Arithmetic arithmetic, Strided a, const float* b, float* c, i64 rows, i64 width, i64 depth, bool add) {
#if AMX
  if (arithmetic == kAmx) {
    const bool by_rows = a.step == 1;  // a row that is longer than the depth ends in zeros
    const Matrix left{a.at, nullptr, nullptr, kFloat32, by_rows ? rows : depth, by_rows ? a.row : a.step, 0};
    const Matrix right{b, nullptr, nullptr, kFloat32, depth, width, 0};
    return multiply_in_amx_on_one_thread({left, by_rows}, {right, false}, depth, {c, width, rows, width, add, false});
  }
#endif
  multiply_words<Pairs>(a, b, c, rows, width, words_of<Pairs>(depth), add);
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

  i64 queries() const { return std::min(tokens - first, kTile); }

  // In the functions below, `size` is the width of a head: `dim` or `value_dim`.
  template <class T>
  auto rows_of_head(const T* from, i64 size, i64 head) const {
    return rows_from(from + (first * heads + kv_head * (heads / kv_heads) + head) * size, heads * size);
  }

  template <class T>
  auto rows_of_keys(const T* from, i64 size, const std::int32_t* keys) const {
    return [=, start = from + kv_head * size, stride = kv_heads * size](i64 j) { return start + keys[j] * stride; };
  }

  // to[word][column]
  template <bool Pairs, class T>
  void read_columns(const T* from, i64 size, float* to) const {
    if (queries() < kTile) std::fill_n(to, words_of<Pairs>(size) * columns(), 0.f);
    for (i64 head = 0; head < heads / kv_heads; ++head)
      copy_turned<Pairs>(rows_of_head(from, size, head), queries(), size, to + head * kTile, columns());
  }

  // to[word of columns][padded(size)]
  template <bool Pairs, class T>
  void read_rows(const T* from, i64 size, float* to) const {
    const i64 width = padded(size);
    if (queries() < kTile) std::fill_n(to, words_of<Pairs>(columns()) * width, 0.f);
    for (i64 head = 0; head < heads / kv_heads; ++head)
      copy_across<Pairs>(rows_of_head(from, size, head), queries(), size, to + words_of<Pairs>(head * kTile) * width, width);
  }

  template <class Factor>
  void write_rows(const float* from, i64 size, Factor factor_of, Numbers to) const {
    each_query([&](i64 column, i64 query) {
      const float *row = from + column * padded(size), factor = factor_of(column);
      each_vector(size, VECTOR_BODY(d, n) { to.write(query * size + d, load(row + d) * factor, n); });
    });
  }

  // Asks for the next tile's rows, so that they arrive while this tile is multiplied.
  template <class T>
  void prefetch(const T* from, i64 size) const {
    const i64 group = heads / kv_heads, next = first + kTile;
    for (i64 row = next; row < std::min(tokens, next + kTile); ++row)
      prefetch_row(from + (row * heads + kv_head * group) * size, group * size);
  }

  void hide_unseen(const std::int32_t* keys, i64 count, float* scores) const {
    const i64 width = columns();
    IntVec lanes{}, tile_depths[kTile / kLanes] = {};
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    std::int32_t deepest = 0;
    if (depths) {
      std::memcpy(tile_depths, query_depths + first, queries() * sizeof(*depths));
      deepest = *std::max_element(query_depths + first, query_depths + first + queries());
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

// What both passes take.
template <class T>
struct Inputs : Shape {
  const T *q, *k, *v;
  float soft_cap;  // of the scores as they are held, which is before their scale
  Arithmetic arithmetic;
};

// body(pairs, inputs)
template <class Body>
void with_inputs(const Shape& shape, const void* q, const void* k, const void* v, float soft_cap, i64 arithmetic, Body body) {
  const auto as = [&](auto number) {
    using T = decltype(number);
    return Inputs<T>{shape, static_cast<const T*>(q), static_cast<const T*>(k), static_cast<const T*>(v),
                     soft_cap / shape.scale(), Arithmetic(arithmetic)};
  };
#if AVX512
  if (arithmetic != kSingle) return with_pairs(arithmetic == kPairs, [&](auto pairs) { body(pairs, as(std::uint16_t())); });
#endif
  body(std::false_type(), as(float()));
}

// One thread's blocks.
template <bool Pairs, class T>
struct Pass : Inputs<T> {
  using Inputs<T>::dim, Inputs<T>::value_dim, Inputs<T>::k, Inputs<T>::soft_cap, Inputs<T>::arithmetic;
  const i64 width = this->columns(), widest = padded(std::max(dim, value_dim));
  Buffer queries{padded(dim) * width}, scores{kBlock * width}, block{kBlock * widest};

  explicit Pass(const Inputs<T>& inputs) : Inputs<T>(inputs) {}

  // to[key][column] = the keys' rows of `from`, times `right`
  void times_columns(const Tile& tile, const T* from, i64 size, const std::int32_t* keys, i64 count, const float* right, float* to) {
    const i64 stride = round_up(words_of<Pairs>(size), kLanes);
    copy_along<Pairs>(tile.rows_of_keys(from, size, keys), count, size, block, stride);
    multiply<Pairs>(arithmetic, {block, stride, 1}, right, to, count, width, size, false);
  }

  // to[column][padded(size)] = or += the keys' rows of `from`, summed by weights[word of keys][column]
  void sum_rows(const Tile& tile, const T* from, i64 size, const std::int32_t* keys, i64 count, const float* weights, float* to, bool add) {
    copy_across<Pairs>(tile.rows_of_keys(from, size, keys), count, size, block, padded(size));
    multiply<Pairs>(arithmetic, {weights, 1, width}, block, to, width, padded(size), count, add);
  }

  // After an odd number of keys, one more row is hidden, so that keys can be taken in twos.
  void score(const Tile& tile, const std::int32_t* keys, i64 count) {
    times_columns(tile, k, dim, keys, count, queries, scores);
    if (soft_cap) apply_soft_cap(scores, count * width, soft_cap);
    tile.hide_unseen(keys, count, scores);
    if (count % 2) std::fill_n(scores + count * width, width, -INFINITY);
  }

  // Puts the numbers of keys j and j + 1 into to[word of keys][column].
  static INLINE void store_two_keys(float* to, i64 j, i64 width, Vec first, Vec second) {
    if constexpr (Pairs) store(to + j / 2 * width, zipped(to_pairs(first, second)));
    else store(to + j * width, first), store(to + (j + 1) * width, second);
  }
};

template <bool Pairs, class T>
struct Forward : Pass<Pairs, T> {
  using Base = Pass<Pairs, T>;
  using Base::Base, Base::width, Base::scores, Base::dim, Base::value_dim;
  Buffer sums{width * padded(value_dim)}, maximum{width}, total{width};

  // Overwrites the scores with their weights.
  void weigh(i64 count, bool has_sums) {
    const i64 stride = width, size = padded(value_dim);
    const float scale = this->scale();
    for (i64 x = 0; x < stride; x += kLanes) {
      float* column = scores + x;
      Vec top = splat(-INFINITY), other = top, sum{};
      for (i64 j = 0; j < count; j += 2)
        top = larger(top, load(column + j * stride)), other = larger(other, load(column + (j + 1) * stride));
      top = larger(load(maximum + x), larger(top, other) * scale);
      for (i64 j = 0; j < count; j += 2) {
        const Vec first = exp_for<Pairs>(load(column + j * stride) * scale - top);
        const Vec second = exp_for<Pairs>(load(column + (j + 1) * stride) * scale - top);
        this->store_two_keys(column, j, stride, first, second);
        sum += first + second;
      }
      float shrink[kLanes];
      store(shrink, exp_lanes(load(maximum + x) - top));
      for (i64 i = 0; has_sums && i < kLanes; ++i)
        for (float *at = sums + (x + i) * size, *end = at + size; at < end; at += kLanes) store(at, load(at) * shrink[i]);
      store(total + x, load(total + x) * load(shrink) + sum);
      store(maximum + x, top);
    }
  }

  void attend(const Tile& tile, const std::vector<std::int32_t>& keys, const float* sinks, Numbers out, void* kept_out, float* log_totals) {
    tile.read_columns<Pairs>(this->q, dim, this->queries);
    std::fill_n(+total, width, 0.f);
    std::fill_n(+maximum, width, -1e30f);  // finite: a query may see no key of the first blocks
    if (sinks) tile.each_query([&](i64 column, i64 query) { maximum[column] = sinks[query % tile.heads], total[column] = 1; });
    for (i64 at = 0; at < i64(keys.size()); at += kBlock) {
      const i64 count = std::min<i64>(kBlock, keys.size() - at);
      this->score(tile, &keys[at], count);
      if (!at) tile.prefetch(this->q, dim);
      weigh(count, at > 0);
      this->sum_rows(tile, this->v, value_dim, &keys[at], count, scores, sums, at > 0);
    }
    const auto share = [&](i64 column) { return 1 / total[column]; };
    tile.write_rows(sums, value_dim, share, out);
    if (kept_out) tile.write_rows(sums, value_dim, share, {kept_out, true});
    tile.each_query([&](i64 column, i64 query) { log_totals[query] = maximum[column] + std::log(total[column]); });
  }
};

struct Gradients {
  const void *any_out, *any_dout;  // in the type of the inputs
  const float* log_totals;
  Numbers dq;
  float* dlog_totals;
};

template <bool Pairs, class T>
struct Backward : Pass<Pairs, T>, Gradients {
  using Base = Pass<Pairs, T>;
  using Base::width, Base::widest, Base::scores, Base::dim, Base::value_dim;
  Buffer query_rows{width * widest}, grads{padded(value_dim) * width}, grad_rows{width * widest};
  Buffer dscores{kBlock * width}, dscore_pairs{Pairs * kBlock / 2 * width}, dqueries{width * padded(dim)};
  Buffer shift{width}, along_out{width};

  Backward(const Inputs<T>& inputs, const Gradients& gradients) : Pass<Pairs, T>(inputs), Gradients(gradients) {}

  // Overwrites the scores with their weights, and the weights' gradients with the scores', both as [key][word]. Returns
  // the latter as [word of keys][column].
  const float* differentiate(i64 count) {
    const i64 stride = width;
    const float inverse_cap = this->soft_cap ? 1 / this->soft_cap : 0, scale = this->scale(), *shifts = shift, *centres = along_out;
    float *weights = scores, *dweights = dscores, *by_pairs = dscore_pairs;
    if (count % 2) std::fill_n(dweights + count * stride, stride, 0.f);
    const auto store_strip = [](float* row, i64 x, const Vec* two) __attribute__((always_inline)) {
      if constexpr (Pairs) store(row + x / 2, to_pairs(two[0], two[1]));
      else store(row + x, two[0]), store(row + x + kLanes, two[1]);
    };
    for (i64 j = 0; j < count; j += 2)
      for (i64 x = 0; x < stride; x += kStrip) {
        Vec weight[2][2], dscore[2][2];
        UNROLLED for (int key = 0; key < 2; ++key) {
          UNROLLED for (int half = 0; half < 2; ++half) {
            const i64 column = x + half * kLanes, at = (j + key) * stride + column;
            const Vec score = load(weights + at);
            weight[key][half] = exp_for<Pairs>(score * scale - load(shifts + column));
            dscore[key][half] = weight[key][half] * (load(dweights + at) - load(centres + column));
            if (inverse_cap) dscore[key][half] *= soft_cap_derivative(score, inverse_cap);
          }
          store_strip(weights + (j + key) * stride, x, weight[key]), store_strip(dweights + (j + key) * stride, x, dscore[key]);
        }
        UNROLLED for (int half = 0; half < 2 * Pairs; ++half)
          this->store_two_keys(by_pairs + x + half * kLanes, j, stride, dscore[0][half], dscore[1][half]);
      }
    return Pairs ? by_pairs : dweights;
  }

  // Adds left[key][column] times right[column][size] to the keys' rows of `to`.
  void add_to_keys(const float* left, const float* right, i64 size, const std::int32_t* keys, i64 count, float* to) {
    float* block = this->block;
    multiply<Pairs>(this->arithmetic, {left, width, 1}, right, block, count, padded(size), width, false);
    for (i64 j = 0; j < count; ++j) {
      float *row = to + keys[j] * (dim + value_dim), *from = block + j * padded(size);
      each_vector(size, VECTOR_BODY(d, n) { store(row + d, load(row + d, n) + load(from + d), n); });
    }
  }

  // `key_grads` is [key][dk, dv], where dk still lacks the scale.
  void attend(const Tile& tile, const std::vector<std::int32_t>& keys, float* key_grads) {
    const T *out = static_cast<const T*>(any_out), *dout = static_cast<const T*>(any_dout);
    tile.read_rows<Pairs>(this->q, dim, query_rows);
    tile.read_columns<Pairs>(this->q, dim, this->queries);
    tile.read_rows<Pairs>(dout, value_dim, grad_rows);
    tile.read_columns<Pairs>(dout, value_dim, grads);
    tile.each_query([&, size = value_dim](i64 column, i64 query) {
      Vec dot{};
      const T *result = out + query * size, *grad = dout + query * size;
      each_vector(size, VECTOR_BODY(d, n) { dot += load(result + d, n) * load(grad + d, n); });
      along_out[column] = sum_lanes(dot);
      if (dlog_totals) dlog_totals[query] = -along_out[column];
      shift[column] = log_totals[query];
    });
    for (i64 at = 0; at < i64(keys.size()); at += kBlock) {
      const i64 count = std::min<i64>(kBlock, keys.size() - at);
      this->score(tile, &keys[at], count);
      if (!at) tile.prefetch(this->q, dim);
      this->times_columns(tile, this->v, value_dim, &keys[at], count, grads, dscores);
      if (!at) tile.prefetch(dout, value_dim);
      this->sum_rows(tile, this->k, dim, &keys[at], count, differentiate(count), dqueries, at > 0);
      if (!at) tile.prefetch(out, value_dim);
      add_to_keys(dscores, query_rows, dim, &keys[at], count, key_grads);
      add_to_keys(scores, grad_rows, value_dim, &keys[at], count, key_grads + dim);
    }
    tile.write_rows(dqueries, dim, [scale = tile.scale()](i64) { return scale; }, dq);
  }
};

}  // namespace

// q is [tokens][heads][dim], k [keys][kv_heads][dim], v [keys][kv_heads][value_dim], out [tokens][heads][value_dim]
// and log_totals [tokens][heads]. `sinks` is [heads] or null, and a `soft_cap` of 0 means that there is none.
// `kept_out`, if given, gets the result in bfloat16.
EXPORT void attention_forward(const void* q, const void* k, const void* v, NUMBERS(out), void* kept_out,
                              float* log_totals, const float* sinks, const void* given, double soft_cap, i64 arithmetic) {
  const Shape shape = *static_cast<const Shape*>(given);
  const auto lists = divide(shape, 4 * thread_count);
  with_inputs(shape, q, k, v, soft_cap, arithmetic, [&](auto pairs, const auto& inputs) {
    parallel_for(lists.size(), [&](i64 part) {
      if (lists[part].empty()) return;
      Forward<decltype(pairs)::value, std::decay_t<decltype(*inputs.q)>> pass(inputs);
      for (const Run& run : lists[part])
        each_tile(inputs, run, [&](const Tile& tile, const auto& keys) { pass.attend(tile, keys, sinks, AS_NUMBERS(out), kept_out, log_totals); });
    });
  });
}

// `dlog_totals`, if given, gets the gradient that a sink's gradient follows from: minus the dot product of out and dout.
EXPORT void attention_backward(const void* q, const void* k, const void* v, const void* out, const float* log_totals,
                               const void* dout, NUMBERS(dq), NUMBERS(dk), NUMBERS(dv), float* dlog_totals,
                               const void* given, double soft_cap, i64 arithmetic) {
  const Shape shape = *static_cast<const Shape*>(given);
  const i64 dim = shape.dim, value_dim = shape.value_dim, both = dim + value_dim, kv_heads = shape.kv_heads;
  const auto lists = divide(shape, thread_count);
  // Each run sums its keys' gradients separately, as [key][dk, dv]. They are added in a fixed order, so results repeat.
  std::vector<std::vector<std::vector<float>>> partial(lists.size());
  with_inputs(shape, q, k, v, soft_cap, arithmetic, [&](auto pairs, const auto& inputs) {
    parallel_for(lists.size(), [&](i64 part) {
      if (lists[part].empty()) return;
      Backward<decltype(pairs)::value, std::decay_t<decltype(*inputs.q)>> pass(inputs, {out, dout, log_totals, AS_NUMBERS(dq), dlog_totals});
      for (const Run& run : lists[part]) {
        float* key_grads = partial[part].emplace_back(shape.keys_within(run.end) * both).data();
        each_tile(shape, run, [&](const Tile& tile, const auto& keys) { pass.attend(tile, keys, key_grads); });
      }
    });
  });
  constexpr i64 kKeys = 16;
  parallel_blocks(shape.key_count, kKeys, [&, dk = AS_NUMBERS(dk), dv = AS_NUMBERS(dv), scale = shape.scale()](i64 begin, i64 end) {
    Buffer sums(kKeys * kv_heads * both);
    for (size_t part = 0; part < lists.size(); ++part)
      for (size_t i = 0; i < lists[part].size(); ++i) {
        const Run& run = lists[part][i];
        for (i64 key = begin, stop = std::min(end, shape.keys_within(run.end)); key < stop; ++key) {
          const float* from = partial[part][i].data() + key * both;
          float* to = sums + ((key - begin) * kv_heads + run.kv_head) * both;
          each_vector(both, VECTOR_BODY(d, n) { store(to + d, load(to + d, n) + load(from + d, n), n); });
        }
      }
    const float* from = sums;
    for (i64 row = begin * kv_heads; row < end * kv_heads; ++row, from += both) {
      each_vector(dim, VECTOR_BODY(d, n) { dk.write(row * dim + d, load(from + d, n) * scale, n); });
      each_vector(value_dim, VECTOR_BODY(d, n) { dv.write(row * value_dim + d, load(from + dim + d, n), n); });
    }
  });
}
