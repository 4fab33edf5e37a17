// Products of a few rows with a weight, as in decoding.
#include "few_rows.h"

namespace {

// Dot products of `Rows` rows with four of the weight's rows, which are read in place, at the speed of memory.
template <Form F, bool Pairs, int Rows>
void dot_tile(const float* x, i64 x_stride, const Matrix w, i64 first, i64 words, const Result& c) {
  Vec sums[Rows][4] = {};
  const auto step = [&](i64 k, auto inside) __attribute__((always_inline)) {
    UNROLLED for (int j = 0; j < 4; ++j) {
      __builtin_prefetch(w.address<F>((first + 4 + j) * w.columns + k * (1 + Pairs)));
      const Vec right = words_along<F, Pairs, inside>(w, first + j, k);
      UNROLLED for (int r = 0; r < Rows; ++r) sums[r][j] = plus_product<Pairs>(sums[r][j], load(x + r * x_stride + k), right);
    }
  };
  i64 k = 0;
  for (; first + 4 <= w.rows && (k + kLanes) * (1 + Pairs) <= w.columns; k += kLanes) step(k, std::true_type());
  for (; k < words; k += kLanes) step(k, std::false_type());
  UNROLLED for (int r = 0; r < Rows; ++r) {
    float totals[4];
    UNROLLED for (int j = 0; j < 4; ++j) totals[j] = sum_lanes(sums[r][j]);
    for (i64 j = 0; j < std::min<i64>(4, w.rows - first); ++j) {
      float& to = c.at[r * c.stride + first + j];
      const float sum = c.adds ? to + totals[j] : totals[j];
      to = c.rounds ? nearest_bfloat16(splat(sum))[0] : sum;
    }
  }
}

template <bool Pairs>
void multiply_in_place(Operand a, Operand b, i64 depth, const Result c) {
  static thread_local Scratch scratch;
  constexpr int kMost = kLanes == 16 ? 4 : 2;
  const i64 words = Pairs ? (depth + 1) / 2 : depth, stride = round_up(words, 16);
  float* x = scratch.floats(round_up(c.rows, kLanes) * stride);
  pack<Pairs>(a, {0, c.rows}, {0, words}, by_lines(x, stride));
  with_form(b.matrix.form, [&](auto form) {
    parallel_blocks(c.columns, 96, [&](i64 begin, i64 end) {
      for (i64 first = begin; first < end; first += 4)
        for (i64 row = 0, count; row < c.rows; row += count) {
          count = c.rows - row >= kMost ? kMost : std::min<i64>(c.rows - row, 2);
          const auto tile = count == 1 ? dot_tile<form, Pairs, 1> : count == 2 ? dot_tile<form, Pairs, 2> : dot_tile<form, Pairs, kMost>;
          tile(x + row * stride, stride, b.matrix, first, words, {c.at + row * c.stride, c.stride, count, c.columns, c.adds, c.rounds});
        }
    });
  });
}

}  // namespace

bool are_few(i64 rows, Form, bool) { return rows <= 8; }

void multiply_few_rows(Operand a, Operand b, i64 depth, Result c) { multiply_in_place<false>(a, b, depth, c); }

#if AVX512
void multiply_few_rows_in_bfloat16(Operand a, Operand b, i64 depth, Result c) { multiply_in_place<true>(a, b, depth, c); }
#endif
