// A fast product copies its operands into the order that it reads them in. That copy is where a bfloat16 or quantized
// weight is widened, so no wide copy of a whole weight is ever made.
//
// A "word" is 32 bits along the depth: one float, or with `Pairs` two bfloat16s, which AVX-512 multiplies at once.
// A "line" is a row of the result for the left operand, and a column of it for the right one.
#pragma once

#include <memory>
#include <utility>

#include "matrix.h"

#if AVX512
// This is written in assembly, so that one library serves CPUs with and without these instructions.
INLINE Vec to_pairs(Vec first, Vec second) {
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
  return first;
}

// Pairs each bfloat16 of the first half with the one in its place in the second half.
INLINE Vec zipped(Vec halves) {
  const Bits places{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi16((__m512i)(places | (places + 16) << 16), (__m512i)halves);
}
#else
Vec to_pairs(Vec, Vec);  // never called
Vec zipped(Vec);
#endif

#if AVX512
INLINE Vec plus_pair_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %3, %0" : "=v"(sum) : "0"(sum), "v"(a), "v"(b));
  return sum;
}
#else
Vec plus_pair_products(Vec, Vec, Vec);  // never called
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
__attribute__((noinline)) inline Vec numbers_at_edge(const Matrix& m, i64 row, i64 column) {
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
  if constexpr (!Pairs) {
    return numbers<F, Inside>(m, word, column);
  } else {
    const Vec upper = numbers<F, Inside>(m, 2 * word, column), lower = numbers<F, Inside>(m, 2 * word + 1, column);
    return F == kBfloat16 ? (Vec)((Bits)upper >> 16 | (Bits)lower) : zipped(to_pairs(upper, lower));
  }
}

struct Span {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

struct Operand {
  const Matrix& matrix;
  bool rows_are_lines;
};

inline void store_square(const Vec* square, float* to, i64 stride, bool transposed) {
  Vec copy[kLanes];
  UNROLLED for (i64 i = 0; i < kLanes; ++i) copy[i] = square[i];
  if (transposed) transpose(copy);
  UNROLLED for (i64 i = 0; i < kLanes; ++i) store(to + i * stride, copy[i]);
}

// Where squares of kLanes lines by kLanes words are copied to. It needs room for whole squares.
struct Packing {
  float* at;
  i64 stride;                  // between a square's rows
  bool by_line;                // whether those are lines, or else words
  i64 next_lines, next_words;  // from a square to its neighbours
};

inline Packing by_lines(float* at, i64 stride) { return {at, stride, true, kLanes * stride, kLanes}; }
inline Packing by_words(float* at, i64 stride) { return {at, stride, false, kLanes, kLanes * stride}; }

template <Form F, bool Pairs, bool Along>
void pack_squares(const Matrix m, Span lines, Span words, const Packing to) {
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
      const i64 line = (Along ? y : x) - lines.begin, word = (Along ? x : y) - words.begin;
      store_square(square, to.at + (line * to.next_lines + word * to.next_words) / kLanes, to.stride, Along != to.by_line);
    }
}

template <bool Pairs>
void pack(Operand from, Span lines, Span words, const Packing to) {
  with_form(from.matrix.form, [&](auto form) {
    (from.rows_are_lines ? pack_squares<form, Pairs, true> : pack_squares<form, Pairs, false>)(from.matrix, lines, words, to);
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
  std::uint16_t* narrow = nullptr;  // if given, the result goes here in bfloat16, and `at` holds only partial sums

  INLINE Result part(i64 row, i64 column, i64 part_rows, i64 part_columns) const {
    const i64 offset = row * stride + column;
    return {at + offset, stride, part_rows, part_columns, adds, rounds, narrow ? narrow + offset : nullptr};
  }

  // For one of several steps that add up to the result.
  INLINE Result step(bool is_first, bool is_last) const {
    return {at, stride, rows, columns, adds || !is_first, rounds && is_last, is_last ? narrow : nullptr};
  }

  INLINE void prefetch(i64 row, i64 count) const {
    if (narrow)
      for (i64 x = 0; x < count; x += 32) __builtin_prefetch(narrow + row * stride + x, 1, 2);
    if (!narrow || adds)
      for (i64 x = 0; x < count; x += 16) __builtin_prefetch(at + row * stride + x, 1, 2);
  }

  INLINE void put(Vec sum, i64 row, i64 column, i64 count) const {
    const i64 index = row * stride + column;
    if (adds) sum += load(at + index, count);
    if (narrow) return store(narrow + index, sum, count);
    store(at + index, rounds ? nearest_bfloat16(sum) : sum, count);
  }

  // Whole vectors at the start of a row. `Pairs` allows the CPU's own conversion to bfloat16.
  template <bool Pairs, int Vectors>
  INLINE void put_row(const Vec* sums, i64 row) const {
    if constexpr (Pairs && Vectors % 2 == 0)
      if (narrow && !adds) {
        UNROLLED for (int v = 0; v < Vectors; v += 2)
          store(reinterpret_cast<float*>(narrow + row * stride + v * kLanes), to_pairs(sums[v], sums[v + 1]));
        return;
      }
    UNROLLED for (int v = 0; v < Vectors; ++v) put(sums[v], row, v * kLanes, kLanes);
  }
};
