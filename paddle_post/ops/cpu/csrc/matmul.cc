// Matrix products. A fast one copies its operands into the order that it reads them in, and that copy is where a
// bfloat16 or quantized weight is widened, so no wide copy of a whole weight is ever made.
//
// A "word" is 32 bits along the depth: one float, or with `Pairs` two bfloat16s, which AVX-512 multiplies at once.
// A "line" is a row of the result for the left operand, and a column of it for the right one.
#include <memory>
#include <utility>

#include "matrix.h"

namespace {

constexpr i64 kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile of the result, which stays in registers
constexpr i64 kPanel = 64;     // columns of the right operand, packed as [word][column] into the second-level cache
constexpr i64 kWords = 1024;   // at most, in a panel
constexpr i64 kFewRows = 8;    // up to which packing a weight costs more than it saves

#if AVX512
// As assembly, so that one library serves CPUs with and without these instructions.
INLINE Vec to_pairs(Vec first, Vec second) {
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
  return first;
}
INLINE Vec plus_pair_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %3, %0" : "=v"(sum) : "0"(sum), "v"(a), "v"(b));
  return sum;
}
#else
Vec to_pairs(Vec, Vec), plus_pair_products(Vec, Vec, Vec);  // never called
#endif

template <bool Pairs>
INLINE Vec plus_product(Vec sum, Vec a, Vec b) {
  if constexpr (Pairs) return plus_pair_products(sum, a, b);
  return sum + a * b;
}

template <i64 From, std::size_t... I>
INLINE Vec interleaved(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(From + I / 2 + I % 2 * kLanes)...});
#endif
}

INLINE void transpose(Vec* square) {
  UNROLLED for (i64 round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    UNROLLED for (i64 i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleaved<0>(square[i], square[i + kLanes / 2], std::make_index_sequence<kLanes>());
      next[2 * i + 1] = interleaved<kLanes / 2>(square[i], square[i + kLanes / 2], std::make_index_sequence<kLanes>());
    }
    UNROLLED for (i64 i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Zero beyond the matrix.
__attribute__((noinline)) Vec numbers_at_edge(const Matrix& m, i64 row, i64 column) {
  Vec v{};
  if (row < m.rows && column < m.columns)
    with_form(m.form, [&](auto form) { v = m.read<form>(row, column, std::min(kLanes, m.columns - column)); });
  return v;
}

template <Form F, bool Inside>
INLINE Vec numbers(const Matrix& m, i64 row, i64 column) {
  if constexpr (Inside) return m.read<F>(row, column);
  return numbers_at_edge(m, row, column);
}

// Words that follow one another in a row.
template <Form F, bool Pairs, bool Inside>
INLINE Vec words_along(const Matrix& m, i64 row, i64 word) {
  if constexpr (!Pairs) return numbers<F, Inside>(m, row, word);
  else if constexpr (F == kBfloat16 && Inside) return load((const float*)m.address<F>(row * m.columns + 2 * word));
  else return to_pairs(numbers<F, Inside>(m, row, 2 * word), numbers<F, Inside>(m, row, 2 * word + kLanes));
}

// One word of several columns, where the depth runs down the rows.
template <Form F, bool Pairs, bool Inside>
INLINE Vec words_across(const Matrix& m, i64 word, i64 column) {
  if (!Pairs) return numbers<F, Inside>(m, word, column);
  Vec upper = numbers<F, Inside>(m, 2 * word, column), lower = numbers<F, Inside>(m, 2 * word + 1, column);
  if (F != kBfloat16) upper = nearest_bfloat16(upper), lower = nearest_bfloat16(lower);
  return (Vec)((Bits)upper >> 16 | (Bits)lower);
}

struct Span {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

struct Operand {
  const Matrix& matrix;
  bool rows_are_lines;
};

void store_square(const Vec* square, float* to, i64 stride, bool transposed) {
  Vec own[kLanes];
  UNROLLED for (i64 i = 0; i < kLanes; ++i) own[i] = square[i];
  if (transposed) transpose(own);
  UNROLLED for (i64 i = 0; i < kLanes; ++i) store(to + i * stride, own[i]);
}

// Copies in squares, into [line][word] or [word][line] with rows `stride` apart. `to` needs room for whole squares.
template <Form F, bool Pairs, bool Along>
void pack_squares(const Matrix m, Span lines, Span words, float* to, i64 stride, bool by_line) {
  const Span down = Along ? lines : words, right = Along ? words : lines;
  constexpr i64 tall = Pairs && !Along ? 2 : 1, wide = Pairs && Along ? 2 : 1;
  for (i64 y = down.begin; y < down.end; y += kLanes)
    for (i64 x = right.begin; x < right.end; x += kLanes) {
      Vec square[kLanes];
      const auto read = [&](auto inside) __attribute__((always_inline)) {
#pragma GCC unroll 2
        for (i64 i = 0; i < kLanes; ++i) {
          for (i64 row = 0; row < tall; ++row)
            __builtin_prefetch(m.address<F>(((y + kLanes + i) * tall + row) * m.columns + x * wide), 0, 2);
          square[i] = Along ? words_along<F, Pairs, inside>(m, y + i, x) : words_across<F, Pairs, inside>(m, y + i, x);
        }
      };
      if ((y + kLanes) * tall <= m.rows && (x + kLanes) * wide <= m.columns) read(std::true_type());
      else read(std::false_type());
      const i64 row = y - down.begin, column = x - right.begin;
      store_square(square, to + (Along == by_line ? row * stride + column : column * stride + row), stride, Along != by_line);
    }
}

template <bool Pairs>
void pack(Operand from, Span lines, Span words, float* to, i64 stride, bool by_line) {
  with_form(from.matrix.form, [&](auto form) {
    (from.rows_are_lines ? pack_squares<form, Pairs, true> : pack_squares<form, Pairs, false>)(from.matrix, lines, words, to, stride, by_line);
  });
}

// Memory that a thread keeps between products.
class Scratch {
 public:
  float* floats(i64 count) {
    if (count > room_) lines_.reset(), lines_.reset(new CacheLine[(room_ = count) / 16 + 1]);
    return lines_[0].floats;
  }

 private:
  struct alignas(64) CacheLine {
    float floats[16];
  };
  std::unique_ptr<CacheLine[]> lines_;
  i64 room_ = -1;
};

struct Result {
  float* at;
  i64 stride, rows, columns;
  bool adds, rounds;
};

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
  const auto finish = [&c](Vec sum, i64 r, i64 x, i64 count) __attribute__((always_inline)) {
    float* to = c.at + r * c.stride + x;
    if (c.adds) sum += load(to, count);
    store(to, c.rounds ? nearest_bfloat16(sum) : sum, count);
  };
  if (c.rows >= Rows && c.columns >= Vectors * kLanes) {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) finish(sums[r][v], r, v * kLanes, kLanes);
    return;
  }
  Vec edge[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) edge[r][v] = sums[r][v];
  for (i64 r = 0; r < std::min<i64>(Rows, c.rows); ++r)
    each_vector(std::min(c.columns, Vectors * kLanes), VECTOR_BODY(x, n) { finish(edge[r][x / kLanes], r, x, n); });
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
      pack<Pairs>(a, {begin, end}, {0, words}, packed + begin * left_stride, left_stride, true);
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
      const Span own{first, std::min(words, first + block)};
      pack<Pairs>(b, columns, own, panel, kPanel, false);
      for (i64 row = rows.begin; row < rows.end; row += kRows) {
        const i64 count = rows.end - row;
        const auto strip = count > 4 ? multiply_strip<Pairs, kRows> : count > 2 ? multiply_strip<Pairs, 4> : multiply_strip<Pairs, 2>;
        strip(left + row * left_stride + first, left_stride, panel, own.size(),
              {c.at + row * c.stride + columns.begin, c.stride, count, columns.size(), c.adds || first > 0,
               c.rounds && own.end == words});
      }
    }
  });
}

// Dot products of `Rows` rows with four of the weight's, which are read where they lie, at the speed of memory.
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
void multiply_few_rows(Operand a, Operand b, i64 depth, const Result c) {
  static thread_local Scratch scratch;
  constexpr int kMost = kLanes == 16 ? 4 : 2;
  const i64 words = Pairs ? (depth + 1) / 2 : depth, stride = round_up(words, 16);
  float* x = scratch.floats(round_up(c.rows, kLanes) * stride);
  pack<Pairs>(a, {0, c.rows}, {0, words}, x, stride, true);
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

// c = or += a b, where either may be transposed. `in_bfloat16` needs a CPU with those instructions.
EXPORT void matmul(const Matrix* a, i64 a_transposed, const Matrix* b, i64 b_transposed, float* c, i64 adds,
                   i64 in_bfloat16, i64 rounds) {
  const i64 rows = a_transposed ? a->columns : a->rows, depth = a_transposed ? a->rows : a->columns;
  const i64 columns = b_transposed ? b->rows : b->columns;
  const bool few = rows <= kFewRows && b_transposed;
  auto product = few ? multiply_few_rows<false> : multiply<false>;
#if AVX512
  if (in_bfloat16) product = few ? multiply_few_rows<true> : multiply<true>;
#endif
  product({*a, !a_transposed}, {*b, bool(b_transposed)}, depth, {c, columns, rows, columns, bool(adds), bool(rounds)});
}
