// Matrix products in vector registers.
#include "amx.h"
#include "few_rows.h"
#include "operands.h"

namespace {

constexpr i64 kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile of the result, which stays in registers
constexpr i64 kPanel = 64;     // columns of the right operand, packed as [word][column] into the second-level cache
constexpr i64 kWords = 1024;   // at most, in a panel

template <bool Pairs, int Rows, int Vectors>
void multiply_tile(const float* a, i64 a_stride, const float* b, i64 words, const Result& c) {
  Vec sums[Rows][Vectors] = {};
  const float* rows[Rows];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    rows[r] = a + std::min<i64>(r, c.rows - 1) * a_stride;
    for (i64 x = 0; x < Vectors * kLanes; x += 16) __builtin_prefetch(c.at + r * c.stride + x, 1, 2);
  }
#pragma GCC unroll 2
  for (i64 k = 0; k < words; ++k, b += kPanel) {
    Vec right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      std::uint32_t word;  // as bits, since a pair may look like a NaN
      std::memcpy(&word, rows[r] + k, 4);
      const Vec left = (Vec)(word + Bits{});
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = plus_product<Pairs>(sums[r][v], left, right[v]);
    }
  }
  if (c.rows >= Rows && c.columns >= Vectors * kLanes) {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) c.put(sums[r][v], r, v * kLanes, kLanes);
    return;
  }
  Vec edge[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) edge[r][v] = sums[r][v];
  for (i64 r = 0; r < std::min<i64>(Rows, c.rows); ++r)
    each_vector(std::min(c.columns, Vectors * kLanes), VECTOR_BODY(x, n) { c.put(edge[r][x / kLanes], r, x, n); });
}

template <bool Pairs, int Rows>
void multiply_strip(const float* a, i64 a_stride, const float* panel, i64 words, Result c) {
  for (; c.columns > 0; c.columns -= kVectors * kLanes, c.at += kVectors * kLanes, panel += kVectors * kLanes) {
    const auto tile = c.columns <= kLanes       ? multiply_tile<Pairs, Rows, 1>
                      : c.columns <= 2 * kLanes ? multiply_tile<Pairs, Rows, 2>
                                                : multiply_tile<Pairs, Rows, kVectors>;
    tile(a, a_stride, panel, words, c);
  }
}

template <bool Pairs>
void multiply(Operand a, Operand b, i64 depth, const Result c) {
  static thread_local Scratch left_scratch, panel_scratch;
  const i64 words = Pairs ? (depth + 1) / 2 : depth, panels = (c.columns + kPanel - 1) / kPanel;
  const i64 blocks = (words + kWords - 1) / kWords, block = round_up((words + blocks - 1) / blocks, kLanes);
  const float* left = static_cast<const float*>(a.matrix.data);
  i64 left_stride = depth;
  if (Pairs || !a.rows_are_lines || a.matrix.form != kFloat32) {
    left_stride = round_up(words, 16) | 16;  // an odd number of cache lines, so that rows don't evict one another
    float* packed = left_scratch.floats(round_up(c.rows, kLanes) * left_stride);
    parallel_blocks(c.rows, 64, [&](i64 begin, i64 end) {
      pack<Pairs>(a, {begin, end}, {0, words}, by_lines(packed + begin * left_stride, left_stride));
    });
    left = packed;
  }
  // Threads share a panel's rows only where there are too few panels, since each of them has to pack it.
  const i64 parts = thread_count > 1 ? std::clamp<i64>((6 * thread_count + panels - 1) / panels, 1, c.rows / 96 + 1) : 1;
  const i64 part_rows = round_up((c.rows + parts - 1) / parts, kRows);
  parallel_for(panels * parts, [&](i64 task) {
    const Span columns{task / parts * kPanel, std::min(c.columns, (task / parts + 1) * kPanel)};
    const Span rows{task % parts * part_rows, std::min(c.rows, (task % parts + 1) * part_rows)};
    float* panel = panel_scratch.floats(kWords * kPanel);
    for (i64 first = 0; first < words; first += block) {
      const Span word_span{first, std::min(words, first + block)};
      pack<Pairs>(b, columns, word_span, by_words(panel, kPanel));
      for (i64 row = rows.begin; row < rows.end; row += kRows) {
        const i64 count = rows.end - row;
        const auto strip = count > 4 ? multiply_strip<Pairs, kRows> : count > 2 ? multiply_strip<Pairs, 4> : multiply_strip<Pairs, 2>;
        strip(left + row * left_stride + first, left_stride, panel, word_span.size(),
              {c.at + row * c.stride + columns.begin, c.stride, count, columns.size(), c.adds || first > 0,
               c.rounds && word_span.end == words});
      }
    }
  });
}

}  // namespace

// c = or += a b, where either may be transposed. `in_bfloat16` and `in_amx` need a CPU with those instructions.
EXPORT void matmul(const Matrix* a, i64 a_transposed, const Matrix* b, i64 b_transposed, float* c, i64 adds,
                   i64 in_bfloat16, i64 in_amx, i64 rounds) {
  const i64 rows = a_transposed ? a->columns : a->rows, depth = a_transposed ? a->rows : a->columns;
  const i64 columns = b_transposed ? b->rows : b->columns;
  const bool few = b_transposed && are_few(rows, b->form, in_bfloat16);
  auto product = few ? multiply_few_rows : multiply<false>;
#if AVX512
  if (in_bfloat16) product = few ? multiply_few_rows_in_bfloat16 : multiply<true>;
#endif
#if AMX
  if (in_amx) product = multiply_in_amx;
#endif
  product({*a, !a_transposed}, {*b, bool(b_transposed)}, depth, {c, columns, rows, columns, bool(adds), bool(rounds)});
}
