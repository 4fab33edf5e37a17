// Fused row and element kernels. Each reads its input once or twice, on every core.
#include "matrix.h"

PoolEntry pool_entry = nullptr;
int thread_count = 1;

constexpr i64 kRowBlock = 32;
constexpr i64 kElementBlock = 1 << 16;

EXPORT void use_threads(PoolEntry entry, i64 count) {
  pool_entry = entry;
  thread_count = count;
}

static float inverse_rms(Vec squares, i64 width, double epsilon) { return 1 / std::sqrt(sum_lanes(squares) / width + epsilon); }

// With a `branch`, it first adds that to `x`, into `total`.
EXPORT void rms_norm_forward(const float* x, NUMBERS(branch), float* total, const float* weight, NUMBERS(y), i64 rows,
                             i64 width, double epsilon) {
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    const Numbers branch = AS_NUMBERS(branch), y = AS_NUMBERS(y);
    for (i64 at = begin * width; at < end * width; at += width) {
      Vec squares{};
      each_vector(width, VECTOR_BODY(i, n) {
        Vec v = load(x + at + i, n);
        if (branch) store(total + at + i, v += branch.read(at + i, n), n);
        squares += v * v;
      });
      const float scale = inverse_rms(squares, width, epsilon), *in = (branch ? total : x) + at;
      each_vector(width, VECTOR_BODY(i, n) { y.write(at + i, load(in + i, n) * scale * load(weight + i, n), n); });
    }
  });
}

// `dx` includes any `dtotal`, and `dbranch` gets a copy of it. `dweight` is added to, and is null for a frozen weight.
EXPORT void rms_norm_backward(const float* x, const float* weight, NUMBERS(dy), const float* dtotal, float* dx,
                              NUMBERS(dbranch), float* dweight, i64 rows, i64 width, double epsilon) {
  const i64 blocks = dweight ? (rows + kRowBlock - 1) / kRowBlock : 0;
  std::vector<float> block_sums(blocks * width);
  parallel_blocks(rows, kRowBlock, [=, all_sums = block_sums.data()](i64 begin, i64 end) {
    const Numbers dy = AS_NUMBERS(dy), dbranch = AS_NUMBERS(dbranch);
    float* sums = dweight ? all_sums + begin / kRowBlock * width : nullptr;
    for (i64 at = begin * width; at < end * width; at += width) {
      Vec squares{}, dot{};
      each_vector(width, VECTOR_BODY(i, n) {
        const Vec v = load(x + at + i, n);
        squares += v * v, dot += dy.read(at + i, n) * v * load(weight + i, n);
      });
      const float scale = inverse_rms(squares, width, epsilon), along_x = sum_lanes(dot) * scale / width * scale;
      each_vector(width, VECTOR_BODY(i, n) {
        const Vec v = load(x + at + i, n), grad = dy.read(at + i, n);
        Vec result = (grad * load(weight + i, n) - v * along_x) * scale;
        if (dtotal) result += load(dtotal + at + i, n);
        store(dx + at + i, result, n);
        if (dbranch) dbranch.write(at + i, result, n);
        if (sums) store(sums + i, load(sums + i, n) + grad * v * scale, n);
      });
    }
  });
  for (i64 block = 0; block < blocks; ++block)
    for (i64 i = 0; i < width; ++i) dweight[i] += block_sums[block * width + i];
}

// y = x + other, or a copy of x.
EXPORT void add_numbers(const float* x, NUMBERS(other), NUMBERS(y), i64 size) {
  parallel_blocks(size, kElementBlock / 4, [=](i64 begin, i64 end) {
    const Numbers other = AS_NUMBERS(other), y = AS_NUMBERS(y);
    each_vector(end - begin, VECTOR_BODY(i, n) {
      const Vec v = load(x + begin + i, n);
      y.write(begin + i, other ? v + other.read(begin + i, n) : v, n);
    });
  });
}

// Turns the first `pairs` pairs of a head, and copies the rest. A `sign` of -1 turns back, which is the gradient.
INLINE void turn(Numbers in, Numbers out, const float* cos, const float* sin, i64 pairs, bool interleaved, i64 dim, float sign) {
  each_vector(dim - 2 * pairs, VECTOR_BODY(i, n) { out.write(2 * pairs + i, in.read(2 * pairs + i, n), n); });
  if (!interleaved)
    return each_vector(pairs, VECTOR_BODY(i, n) {
      const Vec first = in.read(i, n), second = in.read(pairs + i, n), c = load(cos + i, n), s = load(sin + i, n) * sign;
      out.write(i, first * c - second * s, n), out.write(pairs + i, second * c + first * s, n);
    });
  each_vector(2 * pairs, VECTOR_BODY(i, n) {
    const Vec v = in.read(i, n), c = load(cos + i / 2, n / 2), s = load(sin + i / 2, n / 2) * sign;
    Vec partners, own, others;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane)
      partners[lane] = v[lane ^ 1], own[lane] = c[lane / 2], others[lane] = lane % 2 ? s[lane / 2] : -s[lane / 2];
    out.write(i, v * own + partners * others, n);
  });
}

// Splits rows of heads into queries, keys and values, and turns the first two. With `joins`, it does the reverse.
EXPORT void rope(NUMBERS(whole), void* q, void* k, void* v, i64 parts_are_bfloat16, i64 heads, i64 kv_heads,
                 const float* cos, const float* sin, const std::int32_t* positions, i64 pairs, i64 interleaved, i64 rows,
                 i64 dim, i64 joins) {
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    Numbers whole = AS_NUMBERS(whole).from(begin * (heads + 2 * kv_heads) * dim);
    for (i64 row = begin; row < end; ++row) {
      const i64 angles = pairs ? positions[row] * pairs : 0;
      for (int which = 0; which < 3; ++which)
        for (i64 count = which ? kv_heads : heads, head = 0; head < count; ++head, whole = whole.from(dim)) {
          const Numbers part = Numbers{which == 0 ? q : which == 1 ? k : v, parts_are_bfloat16}.from((row * count + head) * dim);
          turn(joins ? part : whole, joins ? whole : part, cos + angles, sin + angles, which < 2 ? pairs : 0, interleaved,
               dim, joins ? -1.f : 1.f);
        }
    }
  });
}

// Threads divide the columns, since a token may stand in many rows.
EXPORT void embedding_backward(const std::int64_t* tokens, const float* dy, float* dweight, i64 rows, i64 width) {
  parallel_blocks(width, 256, [&](i64 begin, i64 end) {
    for (i64 row = 0; row < rows; ++row)
      for (i64 i = begin; i < end; ++i) dweight[tokens[row] * width + i] += dy[row * width + i];
  });
}

EXPORT void round_as_bfloat16(const float* x, float* y, i64 size) {
  parallel_blocks(size, kElementBlock, [=](i64 begin, i64 end) {
    each_vector(end - begin, VECTOR_BODY(i, n) { store(y + begin + i, nearest_bfloat16(load(x + begin + i, n)), n); });
  });
}

// The fields of kernels/activation_spec.py's class, as floats.
struct Activation {
  float linear, cubic, up_offset, limit, is_interleaved, is_gated;

  struct Units {
    Vec gate, up;
  };
  struct Terms {
    Vec result, by_gate, by_up;
  };

  INLINE Vec clamped_gate(Vec gate) const { return limit ? (gate > limit ? splat(limit) : gate) : gate; }

  // The sigmoid is 1 / (1 + this).
  INLINE Vec odds_against(Vec gate) const { return exp_lanes(-gate * (linear + cubic * gate * gate)); }

  INLINE Terms terms(Units in, Vec odds) const {
    if (!is_gated) {
      const Vec positive = in.gate < 0.f ? Vec{} : in.gate;
      return {positive * positive, 2.f * positive, Vec{}};
    }
    if (!limit) return gated(in.gate, in.up + up_offset, odds);
    const Vec most = splat(limit), up = in.up > most ? most : in.up < -most ? -most : in.up;
    const Terms free = gated(clamped_gate(in.gate), up + up_offset, odds);
    return {free.result, in.gate > most ? Vec{} : free.by_gate, (in.up > most) | (in.up < -most) ? Vec{} : free.by_up};
  }

  INLINE Terms gated(Vec gate, Vec up, Vec odds) const {
    const Vec sigmoid = 1.f / (1.f + odds);
    const Vec derivative = sigmoid * (1.f + gate * (1.f - sigmoid) * (linear + 3 * cubic * gate * gate));
    return {gate * up * sigmoid, derivative * up, gate * sigmoid};
  }

  // `n` units from unit `i` of a row that has `width` of them.
  INLINE Units read(Numbers x, i64 row, i64 width, i64 i, i64 n) const {
    if (!is_gated) return {x.read(row * width + i, n), Vec{}};
    x = x.from(2 * row * width);
    if (!is_interleaved) return {x.read(i, n), x.read(width + i, n)};
    float pairs[2 * kLanes] = {};
    store(pairs, x.read(2 * i, n), n), store(pairs + n, x.read(2 * i + n, n), n);
    Units units;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) units.gate[lane] = pairs[2 * lane], units.up[lane] = pairs[2 * lane + 1];
    return units;
  }

  INLINE void write(Numbers x, i64 row, i64 width, i64 i, i64 n, Units units) const {
    if (!is_gated) return x.write(row * width + i, units.gate, n);
    x = x.from(2 * row * width);
    if (!is_interleaved) return x.write(i, units.gate, n), x.write(width + i, units.up, n);
    float pairs[2 * kLanes];
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) pairs[2 * lane] = units.gate[lane], pairs[2 * lane + 1] = units.up[lane];
    x.write(2 * i, load(pairs, n), n), x.write(2 * i + n, load(pairs + n, n), n);
  }

  // finish(units, work(terms), row, unit, count) over a block of rows. In one loop, these steps would make a chain too
  // long for a core to overlap with the next vector's.
  template <class Work, class Finish>
  INLINE void each_unit(Numbers x, i64 begin, i64 end, i64 width, Work work, Finish finish) const {
    constexpr i64 kRun = 32;
    Units units[kRun];
    Vec odds[kRun] = {};
    decltype(work(Terms{})) results[kRun];
    for (i64 row = begin; row < end; ++row)
      for (i64 first = 0; first < width; first += kRun * kLanes) {
        const i64 count = std::min(kRun * kLanes, width - first), vectors = (count + kLanes - 1) / kLanes;
        each_vector(count, VECTOR_BODY(i, n) { units[i / kLanes] = read(x, row, width, first + i, n); });
        const Numbers next_row = x.from(2 * ((row + 1) * width + first));
        for (i64 v = 0; is_gated && v < vectors; ++v) {
          for (i64 half : {0, 1}) __builtin_prefetch(next_row.from((2 * v + half) * kLanes).at);
          odds[v] = odds_against(clamped_gate(units[v].gate));
        }
        for (i64 v = 0; v < vectors; ++v) results[v] = work(terms(units[v], odds[v]));
        each_vector(count, VECTOR_BODY(i, n) { finish(units[i / kLanes], results[i / kLanes], row, first + i, n); });
      }
  }
};

// `y` has `width` units a row. `kept`, if given, gets `x` in bfloat16.
EXPORT void activation_forward(NUMBERS(x), const Activation* settings, NUMBERS(y), std::uint16_t* kept, i64 rows, i64 width) {
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    const Activation activation = *settings;
    const auto finish = [=](Activation::Units units, Vec result, i64 row, i64 i, i64 n) __attribute__((always_inline)) {
      AS_NUMBERS(y).write(row * width + i, result, n);
      if (kept) activation.write({kept, true}, row, width, i, n, units);
    };
    activation.each_unit(AS_NUMBERS(x), begin, end, width, [](Activation::Terms terms) { return terms.result; }, finish);
  });
}

EXPORT void activation_backward(NUMBERS(x), const Activation* settings, NUMBERS(dy), NUMBERS(dx), i64 rows, i64 width) {
  using Units = Activation::Units;
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    const Activation activation = *settings;
    const auto finish = [=](Units, Units slopes, i64 row, i64 i, i64 n) __attribute__((always_inline)) {
      const Vec grad = AS_NUMBERS(dy).read(row * width + i, n);
      activation.write(AS_NUMBERS(dx), row, width, i, n, {grad * slopes.gate, grad * slopes.up});
    };
    const auto slopes = [](Activation::Terms terms) { return Units{terms.by_gate, terms.by_up}; };
    activation.each_unit(AS_NUMBERS(x), begin, end, width, slopes, finish);
  });
}

EXPORT void sum_squares(const void* input, i64 is_bfloat16, double* result, i64 size) {
  constexpr i64 kRun = 1024;  // short enough to add in single precision
  std::vector<double> block_sums((size + kElementBlock - 1) / kElementBlock);
  with_type(input, is_bfloat16, [&](auto x) {
    parallel_blocks(size, kElementBlock, [&](i64 begin, i64 end) {
      double sum = 0;
      for (i64 at = begin; at < end; at += kRun) {
        Vec squares{};
        each_vector(std::min(kRun, end - at), VECTOR_BODY(i, n) { squares += load(x + at + i, n) * load(x + at + i, n); });
        sum += sum_lanes(squares);
      }
      block_sums[begin / kElementBlock] = sum;
    });
  });
  *result = 0;
  for (double sum : block_sums) *result += sum;
}
