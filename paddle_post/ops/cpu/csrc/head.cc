// The softmax of the head, a block of the vocabulary at a time. `BlockedHead` in ops/head.py has the plain forms.
#include "matrix.h"

namespace {

constexpr i64 kRowBlock = 8;

// Returns the sum of exp(logit - top), and gives each vector of those to keep(offset, count, logits, odds).
template <class Keep>
INLINE float sum_odds(const float* logits, i64 width, float top, Keep keep) {
  Vec sums{};
  each_vector(width, VECTOR_BODY(i, n) {
    const Vec some = load(logits + i, n, -INFINITY), odds = exp_lanes(some - top);
    sums += odds;
    keep(i, n, some, odds);
  });
  return sum_lanes(sums);
}

}  // namespace

// Folds a block of logits into each row's maximum, its sum of exp(logit - maximum), and its target's logit. `odds` is
// null, or the logits themselves, or as many bfloat16s. A `soft_cap` of 0 means that there is none.
EXPORT void head_fold(float* logits, const std::int32_t* places, const float* old_maximum, const float* old_total,
                      const float* old_picked, float* maximum, float* total, float* picked, void* odds, i64 is_bfloat16,
                      i64 rows, i64 width, double soft_cap) {
  const float inverse_cap = soft_cap ? 1 / soft_cap : 0;
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      float* in = logits + row * width;
      if (soft_cap) apply_soft_cap(in, width, soft_cap);
      Vec tops = splat(old_maximum[row]);
      each_vector(width, VECTOR_BODY(i, n) { tops = larger(tops, load(in + i, n, -INFINITY)); });
      const float top = maximum[row] = largest_lane(tops);
      const bool has_target = 0 <= places[row] && places[row] < width;
      picked[row] = has_target ? in[places[row]] : old_picked[row];
      const auto sum_into = [&](auto* to) {
        const float sum = sum_odds(in, width, top, [=](i64 i, i64 n, Vec some, Vec odds) __attribute__((always_inline)) {
          store(to + i, inverse_cap ? odds * soft_cap_derivative(some, inverse_cap) : odds, n);
        });
        if (has_target) to[places[row]] = 0;
        return sum;
      };
      const float sum = !odds        ? sum_odds(in, width, top, [](i64, i64, Vec, Vec) {})
                        : is_bfloat16 ? sum_into(static_cast<std::uint16_t*>(odds) + row * width)
                                      : sum_into(static_cast<float*>(odds) + row * width);
      total[row] = old_total[row] * std::exp(old_maximum[row] - top) + sum;
    }
  });
}

// Multiplies each row by its factor. If `places` is given, a row's number at its place becomes its `of_targets`.
EXPORT void head_scale_rows(void* matrix, i64 is_bfloat16, const float* factors, const std::int32_t* places,
                            const float* of_targets, i64 rows, i64 width) {
  const auto scale = [=](auto* x) {
    parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        auto* at = x + row * width;
        const float factor = factors[row];
        each_vector(width, VECTOR_BODY(i, n) { store(at + i, load(at + i, n) * factor, n); });
        if (places && 0 <= places[row] && places[row] < width) store(at + places[row], splat(of_targets[row]), 1);
      }
    });
  };
  is_bfloat16 ? scale(static_cast<std::uint16_t*>(matrix)) : scale(static_cast<float*>(matrix));
}
