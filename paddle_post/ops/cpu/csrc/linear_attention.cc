// The gated delta rule and Mamba 2 over a forest, a chunk of one head at a time.
//
// For a chunk that starts from the state S, let D[i][j] be the decay from token j to token i, and s[i] and e[i] the
// decays from the start to token i and from there to the end. With * for elementwise products:
//
//   Z = V, or for the delta rule the solution of Z = V - s * (K S) - (K K' * D, below the diagonal) U
//   U = rate * Z                        what each token writes
//   O = s * (Q S) + (Q K' * D) U
//   final state = s[last] S + (e * K)' U
//
// States, and the solution for Z, stay in floats in any precision.
// The forward pass keeps nothing. The backward pass computes a head's states again, while they are near the core.
#include <memory>

#include "small_products.h"

namespace {

constexpr i64 kChunk = 32;          // as `CHUNK` in recurrence.py
constexpr i64 kBundles = 16;        // heads that share keys are bundled while that leaves this many for the threads
constexpr float kNoDecay = 1e-18f;  // anything less counts as 0, which keeps products clear of slow denormal numbers
static_assert(kChunk % kStrip == 0);

using Ints = const std::int32_t*;

// `_scan` in recurrence.py gives these fields.
struct Scan {
  const float *qkv, *log_decay, *rate, *skip;
  i64 tokens, key_heads, heads, key_dim, value_dim, is_delta, q_at, k_at, v_at, in_bfloat16;
  double epsilon;

  i64 width() const { return 2 * key_heads * key_dim + heads * value_dim; }
  i64 group() const { return heads / key_heads; }
  const float* query(i64 token, i64 head) const { return qkv + token * width() + q_at + head / group() * key_dim; }
  const float* key(i64 token, i64 head) const { return qkv + token * width() + k_at + head / group() * key_dim; }
  const float* value(i64 token, i64 head) const { return qkv + token * width() + v_at + head * value_dim; }
  float query_length() const { return is_delta ? 1 / std::sqrt(float(key_dim)) : 1; }

  // What gives a query or a key of the delta rule the length 1.
  float to_unit(const float* x) const;
};

INLINE float dot(const float* a, const float* b, i64 size) {
  Vec sum{}, other{};  // two chains of additions take half the time
  i64 done = 0;
  for (; done + kStrip <= size; done += kStrip)
    sum += load(a + done) * load(b + done), other += load(a + done + kLanes) * load(b + done + kLanes);
  each_vector(size - done, VECTOR_BODY(i, n) { sum += load(a + done + i, n) * load(b + done + i, n); });
  return sum_lanes(sum + other);
}

INLINE void assign(float* to, const float* from, float factor, i64 size) {
  each_vector(size, VECTOR_BODY(i, n) { store(to + i, load(from + i, n) * factor, n); });
}

INLINE void add(float* to, const float* from, float factor, i64 size) {
  each_vector(size, VECTOR_BODY(i, n) { store(to + i, load(to + i, n) + load(from + i, n) * factor, n); });
}

float Scan::to_unit(const float* x) const { return is_delta ? 1 / std::sqrt(dot(x, x, key_dim) + float(epsilon)) : 1; }

// As `Pieces` in scan_layout.py.
struct Chunks {
  Ints bounds, parents, ends;
  i64 count, end_count;
  const float* initial;

  // Where the chunks can be cut into runs that need nothing of one another.
  std::vector<i64> trees() const {
    std::vector<i64> cuts{count};
    for (i64 chunk = count - 1, earliest = count; chunk >= 0; --chunk) {
      if (parents[chunk] >= 0) earliest = std::min<i64>(earliest, parents[chunk]);
      if (earliest >= chunk && (!initial || !chunk)) cuts.push_back(chunk);  // trees may share an initial state
    }
    return {cuts.rbegin(), cuts.rend()};
  }

  // For each chunk, the last that starts from its state, or -1.
  std::vector<i64> last_children() const {
    std::vector<i64> last(count, -1);
    for (i64 chunk = 0; chunk < count; ++chunk)
      if (parents[chunk] >= 0) last[parents[chunk]] = chunk;
    return last;
  }
};

// Floats that are not initialized. Where one stands for a state or its gradient, an empty one is all zeros.
using Block = std::unique_ptr<Vec[]>;
Block new_block(i64 size) { return Block(new Vec[size / kLanes]); }
float* floats(const Block& block) { return reinterpret_cast<float*>(block.get()); }

// Multiplies matrices of floats, and with `in_bfloat16` rounds them first, as a GPU's kernels do.
class Products {
 public:
  Products(bool in_bfloat16, i64 largest) : in_bfloat16_(in_bfloat16), left_(in_bfloat16 * largest), right_(largest) {}

  // The next three give operands, which last until the next of their side is made.
  Strided left(Strided a, i64 rows, i64 depth) {
    with_pairs(in_bfloat16_, [&](auto pairs) {
      if constexpr (decltype(pairs)::value) {
        const bool by_rows = a.step == 1;
        const i64 stride = round_up(by_rows ? words_of<true>(depth) : rows, kLanes);
        if (by_rows) copy_along<true>(rows_from(a.at, a.row), rows, depth, left_, stride);
        else copy_across<true>(rows_from(a.at, a.step), depth, rows, left_, stride);
        a = {left_, by_rows ? stride : 1, by_rows ? 1 : stride};
      }
    });
    return a;
  }

  const float* right(const float* b, i64 width, i64 depth) {
    with_pairs(in_bfloat16_, [&](auto pairs) {
      if constexpr (decltype(pairs)::value) copy_across<true>(rows_from(b, width), depth, width, right_, width), b = right_;
    });
    return b;
  }

  // The transpose of b[count][depth], in rows of `width`. Columns beyond `count` hold zeros.
  const float* turned(const float* b, i64 count, i64 width, i64 depth) {
    with_pairs(in_bfloat16_, [&](auto pairs) {
      constexpr bool kPairs = decltype(pairs)::value;
      if (count < width) std::fill_n(+right_, words_of<kPairs>(depth) * width, 0.f);
      copy_turned<kPairs>(rows_from(b, depth), count, depth, right_, width);
    });
    return right_;
  }

  void multiply_operands(Strided a, const float* b, float* c, i64 rows, i64 width, i64 depth, bool add) const {
    with_pairs(in_bfloat16_, [&](auto pairs) {
      constexpr bool kPairs = decltype(pairs)::value;
      multiply_words<kPairs>(a, b, c, rows, width, words_of<kPairs>(depth), add);
    });
  }

  // c[rows][width] = or += a[rows][depth] b[depth][width]
  void multiply(Strided a, const float* b, float* c, i64 rows, i64 width, i64 depth, bool add) {
    multiply_operands(left(a, rows, depth), right(b, width, depth), c, rows, width, depth, add);
  }

  // c[rows][width] = a[rows][depth] b[count][depth]'
  void multiply_turned(const float* a, const float* b, float* c, i64 rows, i64 count, i64 width, i64 depth) {
    multiply_operands(left({a, depth, 1}, rows, depth), turned(b, count, width, depth), c, rows, width, depth, false);
  }

 private:
  bool in_bfloat16_;
  Buffer left_, right_;
};

// One chunk of one head. Rows are padded with zeros to `dk` and `dv` numbers. The n queries and the n keys are stacked,
// so that one product serves both. Mamba 2 reads the state with its queries alone, so `readers` is then n and not 2n.
struct Chunk : Scan {
  const i64 dk = round_up(key_dim, kStrip), dv = round_up(value_dim, kStrip), state_size = dk * dv;
  i64 head, first, n, readers;
  Buffer qk{2 * kChunk * dk}, scaled{2 * kChunk * dk};
  Products products{bool(in_bfloat16), std::max(dk, 2 * kChunk) * std::max(dv, 2 * kChunk)};
  Buffer decays{kChunk * kChunk}, scores{2 * kChunk * kChunk}, read{2 * kChunk * dv}, u{kChunk * dv};
  float from_start[kChunk], rates[kChunk], to_units[2 * kChunk];

  explicit Chunk(const Scan& scan) : Scan(scan) {}

  float* keys() { return qk + n * dk; }
  const float* to_end() { return decays + (n - 1) * kChunk; }

  // `like_qkv` is the inputs or their gradient.
  void prefetch(const float* like_qkv, i64 token) const {
    const float *q = like_qkv + (query(token, head) - qkv), *k = q + (k_at - q_at), *v = like_qkv + (value(token, head) - qkv);
    prefetch_row(q, key_dim), prefetch_row(k, key_dim), prefetch_row(v, value_dim);
  }

  // Reads the inputs, and computes the scores: Q K' * D, and then K K' * D, of which only those below the diagonal count.
  void open(const Chunks& chunks, i64 chunk, bool has_queries) {
    first = chunks.bounds[chunk], n = chunks.bounds[chunk + 1] - first, readers = is_delta ? 2 * n : n;
    float total = 0;
    for (i64 i = 0; i < n; ++i) {
      const float *q = query(first + i, head), *k = key(first + i, head), step = log_decay[(first + i) * heads + head];
      if (has_queries) assign(qk + i * dk, q, (to_units[i] = to_unit(q)) * query_length(), key_dim);
      assign(keys() + i * dk, k, to_units[n + i] = to_unit(k), key_dim);
      rates[i] = rate[(first + i) * heads + head];
      const Vec decay = exp_lanes(Vec{step, total += step});
      from_start[i] = decay[1] < kNoDecay ? 0 : decay[1];
      // As products. A difference of running sums would lose a weak decay after a strong one.
      float* row = decays + i * kChunk;
      for (i64 j = 0; j < kChunk; j += kLanes) {
        const Vec next = i ? load(row - kChunk + j) * decay[0] : Vec{};
        store(row + j, next < kNoDecay ? Vec{} : next);
      }
      row[i] = 1;
    }
    const i64 from = has_queries ? 0 : n;
    if (from == readers) return;
    products.multiply_turned(qk + from * dk, keys(), scores + from * kChunk, readers - from, n, kChunk, dk);
    times_decays(scores, from);
  }

  void times_decays(float* square, i64 from) {
    for (i64 i = from; i < readers; ++i)
      for (i64 j = 0; j < kChunk; j += kLanes) {
        const Vec decay = load(decays + (i < n ? i : i - n) * kChunk + j);
        store(square + i * kChunk + j, decay == 0 ? Vec{} : load(square + i * kChunk + j) * decay);
      }
  }

  // Fills in U, and `read`: s * (Q S) if that is wanted, and then -Z.
  void write(const float* state, bool has_queries) {
    const i64 from = has_queries ? 0 : n, to = state ? readers : from;
    if (to > from) products.multiply({qk + from * dk, dk, 1}, state, read + from * dv, to - from, dv, dk, false);
    for (i64 i = from; i < to; ++i) assign(read + i * dv, read + i * dv, from_start[i < n ? i : i - n], dv);
    std::fill(read + to * dv, read + 2 * n * dv, 0.f);
    for (i64 i = 0; i < n; ++i) {
      float* minus_z = read + (n + i) * dv;
      add(minus_z, value(first + i, head), -1, value_dim);
      if (is_delta) multiply_words<false>({scores + (n + i) * kChunk, kChunk, 1}, u, minus_z, 1, dv, i, true);
      assign(u + i * dv, minus_z, -rates[i], dv);
    }
  }

  void keys_to_end() {
    for (i64 i = 0; i < n; ++i) assign(scaled + i * dk, keys() + i * dk, to_end()[i], dk);
  }

  // to = s[last] from + scaled' right, where `to` may be `from`. Meanwhile, fetch(token) asks for a chunk from `ahead`.
  template <class Fetch>
  void update(const float* from, float* to, const float* right, i64 depth, i64 ahead, Fetch fetch) {
    const Strided left = products.left({scaled, 1, dk}, dk, depth);
    right = products.right(right, dv, depth);
    for (i64 row = 0, asked = 0; row < dk; row += kSmallRows) {
      const i64 rows = std::min<i64>(kSmallRows, dk - row);
      for (; asked * dk < (row + rows) * kChunk; ++asked) fetch(std::clamp<i64>(ahead + asked, 0, tokens - 1));
      if (from) assign(to + row * dv, from + row * dv, from_start[n - 1], rows * dv);
      products.multiply_operands(left.from_row(row), right, to + row * dv, rows, dv, depth, from);
    }
  }

  void advance(const float* state, float* next) {
    keys_to_end();
    update(state, next, u, n, first + n, [&](i64 token) { prefetch(qkv, token); });
  }

  i64 stored_at(i64 row) const { return (row * heads + head) * key_dim * value_dim; }

  Block initial_state(const Chunks& chunks, i64 chunk) const {
    if (!chunks.initial || chunks.parents[chunk] >= 0) return nullptr;
    Block state(new Vec[state_size / kLanes]());
    const float* stored = chunks.initial + stored_at(-1 - chunks.parents[chunk]);
    for (i64 i = 0; i < key_dim; ++i) std::copy_n(stored + i * value_dim, value_dim, floats(state) + i * dv);
    return state;
  }
};

// `dskip` has each token's part. `dinitial` is null or zeros.
struct Gradients {
  const float* dy;
  float *dqkv, *dlog_decay, *drate, *dskip, *dinitial;
};

// The backward pass of a chunk. `dread` stacks dO and -dZ, as `qk` stacks the rows that read the state.
struct ChunkBackward : Chunk, Gradients {
  Buffer dread{2 * kChunk * dv}, dscores{2 * kChunk * kChunk}, dqk{2 * kChunk * dk};

  ChunkBackward(const Scan& scan, const Gradients& gradients) : Chunk(scan), Gradients(gradients) {}

  // `dnext` is the gradient of the final state.
  void of_values(const float* minus_z, const float* dnext) {
    float* du = dread + n * dv;
    for (i64 i = 0; i < n; ++i) {
      assign(u + i * dv, minus_z + i * dv, -rates[i], dv);
      std::copy_n(dy + ((first + i) * heads + head) * value_dim, value_dim, dread + i * dv);
    }
    products.multiply({scores, 1, kChunk}, dread, du, n, dv, n, false);
    if (dnext) keys_to_end(), products.multiply({scaled, dk, 1}, dnext, du, n, dv, dk, true);
    for (i64 i = n - 1; i >= 0; --i) {
      const i64 token = first + i, at = token * heads + head;
      float *row = du + i * dv, *dvalue = dqkv + (value(token, head) - qkv);
      if (is_delta) multiply_words<false>({scores + (n + i + 1) * kChunk + i, 1, kChunk}, row + dv, row, 1, dv, n - 1 - i, true);
      drate[at] = -dot(row, minus_z + i * dv, dv);
      assign(row, row, -rates[i], dv);
      assign(dvalue, row, -1, value_dim);
      if (!skip) continue;
      add(dvalue, dread + i * dv, skip[head], value_dim);
      dskip[at] = dot(dread + i * dv, value(token, head), value_dim);
    }
  }

  // The gradient of a token's decay is the sum of all terms that span it, so no large terms have to cancel.
  void of_keys_and_decays(const float* state, const float* dnext) {
    float from_state[kChunk] = {}, from_token[kChunk] = {}, *dkeys = dqk + n * dk;
    std::fill_n(+dqk, 2 * n * dk, 0.f);
    if (dnext) {
      products.multiply_turned(u, dnext, dkeys, n, dk, dk, dv);
      for (i64 i = 0; i < n; ++i) {
        assign(dkeys + i * dk, dkeys + i * dk, to_end()[i], dk);
        from_token[i] = dot(dkeys + i * dk, keys() + i * dk, dk);
      }
    }
    if (state) {
      products.multiply_turned(dread, state, scaled, readers, dk, dk, dv);
      for (i64 i = 0; i < readers; ++i) {
        const i64 token = i < n ? i : i - n;
        add(dqk + i * dk, scaled + i * dk, from_start[token], dk);
        from_state[token] += from_start[token] * dot(scaled + i * dk, qk + i * dk, dk);
      }
      if (dnext) from_state[n - 1] += from_start[n - 1] * dot(state, dnext, state_size);
    }
    products.multiply_turned(dread, u, dscores, readers, n, kChunk, dv);
    float spanning = 0;
    for (i64 i = n - 1; i >= 0; --i) {
      for (i64 row = i; row < readers; row += n)
        for (i64 j = 0; j < i; ++j) from_token[j] += dscores[row * kChunk + j] * scores[row * kChunk + j];
      Vec earlier{};
      each_vector(i, VECTOR_BODY(j, count) { earlier += load(from_token + j, count); });
      dlog_decay[(first + i) * heads + head] = (spanning += from_state[i]) + sum_lanes(earlier);
      if (is_delta) dscores[(n + i) * kChunk + i] = 0;
    }
    times_decays(dscores, 0);
    for (i64 i = 0; i < readers - n; ++i)  // a key stands on both sides of K K'
      for (i64 j = 0; j < i; ++j) dscores[(n + j) * kChunk + i] = dscores[(n + i) * kChunk + j];
    products.multiply({dscores, kChunk, 1}, keys(), dqk, readers, dk, n, true);
    products.multiply({dscores, 1, kChunk}, qk, dkeys, n, dk, n, true);
  }

  // Takes the gradients back through the normalization, to rows that are `stride` apart.
  void put_keys(float* to_queries, float* to_keys, i64 stride, bool adds) {
    for (i64 i = 0; i < 2 * n; ++i) {
      const float length = i < n ? query_length() : 1, *unit = qk + i * dk;
      float *row = dqk + i * dk, *to = i < n ? to_queries + (first + i) * stride : to_keys + (first + i - n) * stride;
      if (is_delta) add(row, unit, -dot(row, unit, dk) / (length * length), dk);
      adds ? add(to, row, to_units[i] * length, key_dim) : assign(to, row, to_units[i] * length, key_dim);
    }
  }

  // From the gradient of the final state to that of the state that the chunk starts from.
  Block of_state(Block dstate) {
    const float* dnext = floats(dstate);
    if (!dnext) dstate = new_block(state_size);
    for (i64 i = 0; i < readers; ++i) assign(scaled + i * dk, qk + i * dk, from_start[i < n ? i : i - n], dk);
    update(dnext, floats(dstate), dread, readers, first - kChunk, [&](i64 token) {
      prefetch(qkv, token), prefetch(dqkv, token), prefetch_row(dy + (token * heads + head) * value_dim, value_dim);
    });
    return dstate;
  }
};

}  // namespace

EXPORT void linear_attention_forward(const Scan* scan, const Chunks* forest, float* y, float* final_states) {
  const Chunks& chunks = *forest;
  const std::vector<i64> trees = chunks.trees(), last_children = chunks.last_children();
  std::vector<i64> final_rows(chunks.count, -1);
  for (i64 row = 0; row < chunks.end_count; ++row) final_rows[chunks.ends[row]] = row;
  parallel_for((trees.size() - 1) * scan->heads, [&](i64 task) {
    const i64 begin = trees[task / scan->heads], end = trees[task / scan->heads + 1];
    Chunk c(*scan);
    c.head = task % c.heads;
    std::vector<Block> states(end - begin);  // a chunk's last child takes its state over
    for (i64 chunk = begin; chunk < end; ++chunk) {
      const i64 parent = chunks.parents[chunk];
      const bool takes_over = parent >= 0 && last_children[parent] == chunk;
      Block own = takes_over ? std::move(states[parent - begin]) : c.initial_state(chunks, chunk);
      const float* state = floats(own || parent < 0 ? own : states[parent - begin]);
      c.open(chunks, chunk, true);
      c.write(state, true);
      c.products.multiply({c.scores, kChunk, 1}, c.u, c.read, c.n, c.dv, c.n, true);
      for (i64 i = 0; i < c.n; ++i) {
        if (c.skip) add(c.read + i * c.dv, c.value(c.first + i, c.head), c.skip[c.head], c.value_dim);
        std::copy_n(c.read + i * c.dv, c.value_dim, y + ((c.first + i) * c.heads + c.head) * c.value_dim);
      }
      if (last_children[chunk] < 0 && final_rows[chunk] < 0) continue;
      if (!own) own = new_block(c.state_size);
      c.advance(state, floats(own));
      for (i64 i = 0; final_rows[chunk] >= 0 && i < c.key_dim; ++i)
        std::copy_n(floats(own) + i * c.dv, c.value_dim, final_states + c.stored_at(final_rows[chunk]) + i * c.value_dim);
      if (last_children[chunk] >= 0) states[chunk - begin] = std::move(own);
    }
  });
}

// A task has a bundle of heads with the same keys. A key head's first bundle writes the gradients of its queries and
// keys. The others' are added at the end, in an order that does not depend on the threads.
EXPORT void linear_attention_backward(const Scan* scan, const Chunks* forest, const Gradients* gradients) {
  const Chunks& chunks = *forest;
  const std::vector<i64> trees = chunks.trees(), last_children = chunks.last_children();
  i64 bundle = std::clamp<i64>(scan->heads / kBundles, 1, scan->group());
  while (scan->group() % bundle) --bundle;
  const i64 bundles = scan->heads / bundle, others = scan->group() / bundle - 1, key_dim = scan->key_dim;
  const i64 spare_width = scan->key_heads * others * 2 * key_dim;
  const std::unique_ptr<float[]> spare(new float[scan->tokens * spare_width]);
  const auto spare_of = [&](i64 head, i64 other) { return &spare[(head / scan->group() * others + other) * 2 * key_dim]; };
  const auto gradient_of = [&](const float* input) { return gradients->dqkv + (input - scan->qkv); };
  parallel_for((trees.size() - 1) * bundles, [&](i64 task) {
    const i64 begin = trees[task / bundles], end = trees[task / bundles + 1], first_head = task % bundles * bundle;
    const i64 other = task % bundles % (others + 1) - 1, first_token = chunks.bounds[begin];
    ChunkBackward c(*scan, *gradients);
    const Block all_minus_z = new_block((chunks.bounds[end] - first_token) * c.dv);
    const Block states = new_block((end - begin) * c.state_size);
    const auto minus_z = [&] { return floats(all_minus_z) + (c.first - first_token) * c.dv; };
    const auto state_after = [&](i64 chunk) { return floats(states) + (chunk - begin) * c.state_size; };
    Block initial;
    const auto state_before = [&](i64 chunk) {
      return chunks.parents[chunk] >= 0 ? state_after(chunks.parents[chunk]) : floats(initial = c.initial_state(chunks, chunk));
    };
    for (c.head = first_head; c.head < first_head + bundle; ++c.head) {
      for (i64 chunk = begin; chunk < end; ++chunk) {
        const float* state = state_before(chunk);
        c.open(chunks, chunk, false);
        c.write(state, false);
        std::copy_n(c.read + c.n * c.dv, c.n * c.dv, minus_z());
        if (last_children[chunk] >= 0) c.advance(state, state_after(chunk));
      }
      std::vector<Block> dstates(end - begin);  // each is the sum over a chunk's children
      for (i64 chunk = end - 1; chunk >= begin; --chunk) {
        const i64 parent = chunks.parents[chunk];
        Block dnext = std::move(dstates[chunk - begin]);
        c.open(chunks, chunk, true);
        c.of_values(minus_z(), floats(dnext));
        c.of_keys_and_decays(state_before(chunk), floats(dnext));
        const bool adds = c.head > first_head;
        if (other < 0) c.put_keys(gradient_of(c.query(0, c.head)), gradient_of(c.key(0, c.head)), c.width(), adds);
        else c.put_keys(spare_of(c.head, other), spare_of(c.head, other) + key_dim, spare_width, adds);
        if (parent < 0 && !c.dinitial) continue;
        Block dstate = c.of_state(std::move(dnext));
        if (parent < 0) {
          for (i64 i = 0; i < key_dim; ++i)
            add(c.dinitial + c.stored_at(-1 - parent) + i * c.value_dim, floats(dstate) + i * c.dv, 1, c.value_dim);
        } else if (Block& sum = dstates[parent - begin]; sum) {
          add(floats(sum), floats(dstate), 1, c.state_size);
        } else {
          sum = std::move(dstate);
        }
      }
    }
  });
  parallel_blocks(others ? scan->tokens : 0, kChunk, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token)
      for (i64 head = 0; head < scan->heads; head += scan->group())
        for (i64 other = 0; other < others; ++other) {
          const float* part = spare_of(head, other) + token * spare_width;
          add(gradient_of(scan->query(token, head)), part, 1, key_dim);
          add(gradient_of(scan->key(token, head)), part + key_dim, 1, key_dim);
        }
  });
}

// One token for each row. The delta rule's second pass over a state finds it in the core's cache.
EXPORT void linear_attention_step(const Scan* scan, float* y, float* pool, Ints reads, Ints writes) {
  const Scan s = *scan;
  const i64 dk = s.key_dim, dv = s.value_dim;
  parallel_blocks(s.tokens * s.heads, 2, [=](i64 begin, i64 end) {
    Buffer buffer(dv);
    float* u = buffer;
    for (i64 at = begin; at < end; ++at) {
      const i64 row = at / s.heads, head = at % s.heads;
      const float *q = s.query(row, head), *k = s.key(row, head), *v = s.value(row, head);
      const float* state = pool + (reads[row] * s.heads + head) * dk * dv;
      float *next = pool + (writes[row] * s.heads + head) * dk * dv, *out = y + at * dv;
      const float decay = exp_lanes(splat(s.log_decay[at]))[0];
      const float q_scale = s.to_unit(q) * s.query_length(), k_scale = s.to_unit(k);
      assign(u, v, 1, dv);
      for (i64 i = 0; s.is_delta && i < dk; ++i) add(u, state + i * dv, -decay * k_scale * k[i], dv);
      assign(u, u, s.rate[at] * k_scale, dv);
      assign(out, v, s.skip ? s.skip[head] : 0, dv);
      for (i64 i = 0; i < dk; ++i, state += dv, next += dv) {
        const float key = k[i], query = q[i] * q_scale;
        each_vector(dv, VECTOR_BODY(j, n) {
          const Vec updated = load(state + j, n) * decay + load(u + j, n) * key;
          store(next + j, updated, n), store(out + j, load(out + j, n) + updated * query, n);
        });
      }
    }
  });
}
