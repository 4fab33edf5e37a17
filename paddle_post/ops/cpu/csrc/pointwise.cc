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

EXPORT void rms_norm_forward(const float* x, const float* weight, float* y, float* inverse_rms, i64 rows, i64 width,
                             double epsilon) {
  parallel_blocks(rows, kRowBlock, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float* in = x + row * width;
      Vec squares{};
      each_vector(width, VECTOR_BODY(i, n) { squares += load(in + i, n) * load(in + i, n); });
      const float scale = inverse_rms[row] = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
      each_vector(width, VECTOR_BODY(i, n) {
        store(y + row * width + i, load(in + i, n) * scale * load(weight + i, n), n);
      });
    }
  });
}

// `dweight` is null for a frozen weight.
EXPORT void rms_norm_backward(const float* x, const float* weight, const float* inverse_rms, const float* dy, float* dx,
                              float* dweight, i64 rows, i64 width) {
  const i64 blocks = dweight ? (rows + kRowBlock - 1) / kRowBlock : 0;
  std::vector<float> block_sums(blocks * width);
  parallel_blocks(rows, kRowBlock, [&](i64 begin, i64 end) {
    float* sums = dweight ? block_sums.data() + begin / kRowBlock * width : nullptr;
    for (i64 row = begin; row < end; ++row) {
      const float *in = x + row * width, *grad = dy + row * width;
      const float scale = inverse_rms[row];
      Vec dot{};
      each_vector(width, VECTOR_BODY(i, n) {
        const Vec product = load(grad + i, n) * load(in + i, n) * scale;
        dot += product * load(weight + i, n);
        if (sums) store(sums + i, load(sums + i, n) + product, n);
      });
      const float along_x = sum_lanes(dot) / width * scale;
      each_vector(width, VECTOR_BODY(i, n) {
        store(dx + row * width + i, (load(grad + i, n) * load(weight + i, n) - load(in + i, n) * along_x) * scale, n);
      });
    }
  });
  if (dweight) std::fill_n(dweight, width, 0.f);
  for (i64 block = 0; block < blocks; ++block)
    for (i64 i = 0; i < width; ++i) dweight[i] += block_sums[block * width + i];
}

// Turns the first `pairs` pairs of `heads` heads a row, and copies the rest. The rows of `x` and `y` start `x_width` and
// `y_width` apart, so either may be a part of a wider matrix. A `direction` of -1 turns back, which is the gradient.
EXPORT void rope(const float* x, i64 x_width, float* y, i64 y_width, const float* cos, const float* sin,
                 const std::int32_t* positions, i64 pairs, i64 interleaved, i64 rows, i64 heads, i64 dim,
                 double direction) {
  const float sign = direction;
  parallel_blocks(rows, kRowBlock, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row)
      for (i64 at = 0; at < heads * dim; at += dim) {
        const float* __restrict in = x + row * x_width + at;
        float* __restrict out = y + row * y_width + at;
        std::copy(in + 2 * pairs, in + dim, out + 2 * pairs);
        if (!pairs) continue;
        const float *c = cos + positions[row] * pairs, *s = sin + positions[row] * pairs;
        if (interleaved) {
          for (i64 i = 0; i < pairs; ++i) {
            out[2 * i] = in[2 * i] * c[i] - in[2 * i + 1] * (s[i] * sign);
            out[2 * i + 1] = in[2 * i + 1] * c[i] + in[2 * i] * (s[i] * sign);
          }
          continue;
        }
        each_vector(pairs, VECTOR_BODY(i, n) {
          const Vec first = load(in + i, n), second = load(in + pairs + i, n), turn = load(s + i, n) * sign;
          store(out + i, first * load(c + i, n) - second * turn, n);
          store(out + pairs + i, second * load(c + i, n) + first * turn, n);
        });
      }
  });
}

// y[row] = the sum over j of weights[row][j] x[picked[row][j]]. Without weights they are 1.
EXPORT void sum_rows(const float* x, const std::int32_t* picked, const float* weights, float* y, i64 rows, i64 each,
                     i64 width) {
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row)
      each_vector(width, VECTOR_BODY(i, n) {
        Vec sum{};
        for (i64 j = row * each; j < (row + 1) * each; ++j)
          sum += load(x + picked[j] * width + i, n) * (weights ? weights[j] : 1.f);
        store(y + row * width + i, sum, n);
      });
  });
}

// products[row][j] = x[picked[row][j]] . others[row]
EXPORT void row_products(const float* x, const std::int32_t* picked, const float* others, float* products, i64 rows,
                         i64 each, i64 width) {
  parallel_blocks(rows * each, kRowBlock, [=](i64 begin, i64 end) {
    for (i64 j = begin; j < end; ++j) {
      Vec sum{};
      each_vector(width, VECTOR_BODY(i, n) { sum += load(x + picked[j] * width + i, n) * load(others + j / each * width + i, n); });
      products[j] = sum_lanes(sum);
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

  INLINE Terms terms(Units in) const {
    if (!is_gated) {
      const Vec positive = in.gate < 0.f ? Vec{} : in.gate;
      return {positive * positive, 2.f * positive, Vec{}};
    }
    const Vec most = splat(limit ? limit : INFINITY), gate = in.gate > most ? most : in.gate;
    const Vec up = (in.up > most ? most : in.up < -most ? -most : in.up) + up_offset;
    const Vec sigmoid = 1.f / (1.f + exp_lanes(-gate * (linear + cubic * gate * gate)));
    const Vec derivative = sigmoid * (1.f + gate * (1.f - sigmoid) * (linear + 3 * cubic * gate * gate));
    return {gate * up * sigmoid, in.gate > most ? Vec{} : derivative * up,
            (in.up > most) | (in.up < -most) ? Vec{} : gate * sigmoid};
  }

  // `n` units from unit `i` of a row that has `width` of them.
  template <class T>
  INLINE Units read(const T* x, i64 row, i64 width, i64 i, i64 n) const {
    if (!is_gated) return {load(x + row * width + i, n), Vec{}};
    x += 2 * row * width;
    if (!is_interleaved) return {load(x + i, n), load(x + width + i, n)};
    float pairs[2 * kLanes] = {};
    store(pairs, load(x + 2 * i, n), n), store(pairs + n, load(x + 2 * i + n, n), n);
    Units units;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) units.gate[lane] = pairs[2 * lane], units.up[lane] = pairs[2 * lane + 1];
    return units;
  }

  template <class T>
  INLINE void write(T* x, i64 row, i64 width, i64 i, i64 n, Units units) const {
    if (!is_gated) return store(x + row * width + i, units.gate, n);
    x += 2 * row * width;
    if (!is_interleaved) return store(x + i, units.gate, n), store(x + width + i, units.up, n);
    float pairs[2 * kLanes];
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) pairs[2 * lane] = units.gate[lane], pairs[2 * lane + 1] = units.up[lane];
    store(x + 2 * i, load(pairs, n), n), store(x + 2 * i + n, load(pairs + n, n), n);
  }
};

// `y` has `width` units a row. `kept`, if given, gets `x` in bfloat16.
EXPORT void activation_forward(const void* input, i64 is_bfloat16, const Activation* settings, float* y,
                               std::uint16_t* kept, i64 rows, i64 width) {
  with_type(input, is_bfloat16, [&](auto x) {
    parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
      const Activation activation = *settings;
      for (i64 row = begin; row < end; ++row)
        each_vector(width, VECTOR_BODY(i, n) {
          const auto units = activation.read(x, row, width, i, n);
          store(y + row * width + i, activation.terms(units).result, n);
          if (kept) activation.write(kept, row, width, i, n, units);
        });
    });
  });
}

EXPORT void activation_backward(const void* input, i64 is_bfloat16, const Activation* settings, const float* dy,
                                float* dx, i64 rows, i64 width) {
  with_type(input, is_bfloat16, [&](auto x) {
    parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
      const Activation activation = *settings;
      for (i64 row = begin; row < end; ++row)
        each_vector(width, VECTOR_BODY(i, n) {
          const auto terms = activation.terms(activation.read(x, row, width, i, n));
          const Vec grad = load(dy + row * width + i, n);
          activation.write(dx, row, width, i, n, {grad * terms.by_gate, grad * terms.by_up});
        });
    });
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
