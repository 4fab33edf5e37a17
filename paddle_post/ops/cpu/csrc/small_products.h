// Products of matrices that fit in a core's cache, and so are not worth packing. operands.h says what a word is.
#pragma once

#include "operands.h"

constexpr i64 kStrip = 2 * kLanes;  // the columns that one register tile covers

template <bool Pairs>
constexpr i64 words_of(i64 numbers) { return Pairs ? (numbers + 1) / 2 : numbers; }

// A matrix of words whose strides are free, so that it can be read transposed.
struct Strided {
  const float* at;
  i64 row, step;

  Strided from_row(i64 first) const { return {at + first * row, row, step}; }
};

template <bool Pairs, int Rows, int Vectors>
INLINE void multiply_small_tile(Strided a, const float* b, float* c, i64 width, i64 words, bool add) {
  Vec sums[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = add ? load(c + r * width + v * kLanes) : Vec{};
  for (i64 k = 0; k < words; ++k, a.at += a.step, b += width) {
    Vec right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      std::uint32_t word;  // as bits, since a pair may look like a NaN
      std::memcpy(&word, a.at + r * a.row, 4);
      const Vec left = (Vec)(word + Bits{});
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = plus_product<Pairs>(sums[r][v], left, right[v]);
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) store(c + r * width + v * kLanes, sums[r][v]);
}

// Takes the rows from `first` on, `Rows` at a time, and returns the first that is left. Fewer rows get wider tiles,
// since a sum must wait several cycles for its last term.
template <bool Pairs, int Rows, int Vectors>
INLINE i64 multiply_small_rows(Strided a, const float* b, float* c, i64 first, i64 rows, i64 width, i64 words, bool add) {
  const i64 end = rows - (rows - first) % Rows;
  i64 x = 0;
  for (; x + Vectors * kLanes <= width; x += Vectors * kLanes)
    for (i64 r = first; r < end; r += Rows)
      multiply_small_tile<Pairs, Rows, Vectors>(a.from_row(r), b + x, c + r * width + x, width, words, add);
  for (; Vectors > 2 && x < width; x += kStrip)
    for (i64 r = first; r < end; r += Rows)
      multiply_small_tile<Pairs, Rows, 2>(a.from_row(r), b + x, c + r * width + x, width, words, add);
  return end;
}

constexpr int kSmallRows = kLanes == 16 ? 8 : 6;

// c[rows][width] = or += a[rows][words] b[words][width], where `width` is a multiple of kStrip.
template <bool Pairs>
__attribute__((noinline)) void multiply_words(Strided a, const float* b, float* c, i64 rows, i64 width, i64 words, bool add) {
  i64 done = 0;
  if (rows >= kSmallRows) done = multiply_small_rows<Pairs, kSmallRows, 2>(a, b, c, done, rows, width, words, add);
  if (rows - done >= 4) done = multiply_small_rows<Pairs, 4, kLanes == 16 ? 4 : 2>(a, b, c, done, rows, width, words, add);
  if (rows - done >= 2) done = multiply_small_rows<Pairs, 2, 4>(a, b, c, done, rows, width, words, add);
  if (rows > done) multiply_small_rows<Pairs, 1, 8>(a, b, c, done, rows, width, words, add);
}

// As `exp_lanes`. With `Pairs` the result is about to be rounded to bfloat16, and a shorter series gives it to 4e-6.
template <bool Pairs>
INLINE Vec exp_for(Vec x) {
#if AVX512
  if constexpr (Pairs) {
    const Vec power = x * 1.44269504f, r = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec series = (((r * 0.01342690f + 0.05224213f) * r + 0.24128037f) * r + 0.69304482f) * r + 1.f;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-70.f), _CMP_NLT_UQ), series, power);
  }
#endif
  return exp_lanes(x);
}

// A vector of a row's numbers from `first` on, with zeros after the row's end.
INLINE Vec load_within(const float* row, i64 first, i64 size) {
  if (first + kLanes <= size) return load(row + first);
#if AVX512
  return _mm512_maskz_loadu_ps((1 << std::max<i64>(size - first, 0)) - 1, row + first);
#else
  return first < size ? load(row + first, size - first) : Vec{};
#endif
}

#if AVX512
INLINE Vec load_within(const std::uint16_t* row, i64 first, i64 size) {
  if (first + kLanes <= size) return load(row + first);
  return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1 << std::max<i64>(size - first, 0)) - 1, row + first)) << 16);
}
#endif

template <bool Pairs, class T>
INLINE Vec load_words(const T* row, i64 word, i64 size) {
  if (Pairs && sizeof(T) == 2 && 2 * word + kStrip <= size) return load(reinterpret_cast<const float*>(row) + word);
  if constexpr (!Pairs) return load_within(row, word, size);
  else return to_pairs(load_within(row, 2 * word, size), load_within(row, 2 * word + kLanes, size));
}

// The three functions below copy `count` rows of `size` numbers, and `row_at(i)` gives a row.

// to[i][word], where the depth runs along the rows. Rows are padded to whole vectors.
template <bool Pairs, class RowAt>
INLINE void copy_along(RowAt row_at, i64 count, i64 size, float* to, i64 stride) {
  for (i64 i = 0; i < count; ++i) {
    const auto* row = row_at(i);
    for (i64 word = 0; word < words_of<Pairs>(size); word += kLanes) store(to + i * stride + word, load_words<Pairs>(row, word, size));
  }
}

// to[word][column], where the depth runs down the rows. Rows are padded with zeros to `stride`.
template <bool Pairs, class RowAt>
INLINE void copy_across(RowAt row_at, i64 count, i64 size, float* to, i64 stride) {
  for (i64 i = 0; i < count; i += 1 + Pairs, to += stride) {
    const bool has_next = Pairs && i + 1 < count;
    const auto *row = row_at(i), *next = row_at(i + has_next);
    for (i64 x = 0; x < stride; x += kLanes) {
      const Vec first = load_within(row, x, size);
      if constexpr (Pairs) store(to + x, zipped(to_pairs(first, has_next ? load_within(next, x, size) : Vec{})));
      else store(to + x, first);
    }
  }
}

// to[word][i], where the depth runs along the rows. It writes whole squares, and zeros for the rows beyond `count`.
template <bool Pairs, class RowAt>
INLINE void copy_turned(RowAt row_at, i64 count, i64 size, float* to, i64 stride) {
  for (i64 first = 0; first < count; first += kLanes)
    for (i64 word = 0; word < words_of<Pairs>(size); word += kLanes) {
      Vec square[kLanes];
      if (first + kLanes <= count && (word + kLanes) * (1 + Pairs) <= size) {
        UNROLLED for (i64 i = 0; i < kLanes; ++i)
          square[i] = load_words<Pairs>(row_at(first + i) + word * (1 + Pairs), 0, kStrip);
      } else {
#pragma GCC unroll 1
        for (i64 i = 0; i < kLanes; ++i)
          square[i] = first + i < count ? load_words<Pairs>(row_at(first + i), word, size) : Vec{};
      }
      store_square(square, to + word * stride + first, stride, true);
    }
}

template <class T>
inline auto rows_from(const T* first, i64 stride) {
  return [=](i64 i) { return first + i * stride; };
}

// A head's rows lie too far apart for the CPU to foresee.
template <class T>
INLINE void prefetch_row(const T* row, i64 size) {
  for (i64 i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
}

// body(pairs), with whether to multiply in bfloat16 as a constant.
template <class Body>
INLINE void with_pairs([[maybe_unused]] bool in_bfloat16, Body body) {
#if AVX512
  if (in_bfloat16) return body(std::true_type());
#endif
  body(std::false_type());
}

// Zeroed floats, aligned for whole-vector loads.
class Buffer {
 public:
  explicit Buffer(i64 size) : vectors_((size + kLanes - 1) / kLanes) {}
  operator float*() { return reinterpret_cast<float*>(vectors_.data()); }

 private:
  struct alignas(sizeof(Vec)) Aligned {
    float lanes[kLanes];
  };
  std::vector<Aligned> vectors_;
};
