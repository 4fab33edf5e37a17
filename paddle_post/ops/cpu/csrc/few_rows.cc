// Products of a few rows with a weight, as in decoding. The weight is read once, from start to end, and is fetched from
// memory well ahead of the arithmetic, so that the two overlap.
#include "few_rows.h"

namespace {

constexpr i64 kAhead = 4096;                    // bytes, beyond the tile that is being read
constexpr int kVectors = kLanes == 16 ? 4 : 2;  // a tile's side, in rows or in vectors of rows
constexpr i64 kStrip = 48;                      // of the weight's rows: a multiple of every tile's and of a vector
constexpr i64 kMostDotted = 8, kMostRows = 32 * kVectors;

INLINE void fetch(const char* address) { __builtin_prefetch(address, 0, 3); }

// body(x, begin, end) over the weight's rows. Threads get long runs, because the start of a run is not fetched ahead.
// Each fills `size` floats of its own with pack_left(x), which is faster than to wait for another's and then fetch them.
template <class Pack, class Body>
void in_runs(const Matrix& w, i64 size, Pack pack_left, Body body) {
  static thread_local Scratch scratch;
  const i64 runs = thread_count * (1 + w.rows * w.columns / thread_count / (1 << 19));
  const i64 run = round_up((w.rows + runs - 1) / runs, kStrip);
  std::atomic<i64> next{0};
  parallel_for(std::min<i64>(thread_count, (w.rows + run - 1) / run), [&](i64) {
    float* x = nullptr;
    for (i64 begin; (begin = next.fetch_add(run)) < w.rows;) {
      if (!x) pack_left(x = scratch.floats(size));
      body(x, begin, std::min(w.rows, begin + run));
    }
  });
}

// Lane i of the result is the sum of the lanes of vector i.
template <int Count>
INLINE Vec sums_of_lanes(const Vec* vectors) {
  if constexpr (Count == 1) return vectors[0];
  else {
    constexpr auto lanes = std::make_index_sequence<kLanes>();
    Vec halved[Count / 2];
    UNROLLED for (int i = 0; i < Count / 2; ++i)
      halved[i] = interleaved<0>(vectors[i], vectors[i + Count / 2], lanes) + interleaved<kLanes / 2>(vectors[i], vectors[i + Count / 2], lanes);
    return sums_of_lanes<Count / 2>(halved);
  }
}

// Dot products of `Rows` rows with four of the weight's rows. Each is left in a vector's lanes, in sums[row][column].
template <Form F, bool Pairs, int Rows>
void dot_tile(const float* x, i64 x_stride, const Matrix w, i64 first, i64 words, Vec (*to)[kLanes], i64 column) {
  constexpr i64 kNumbers = kLanes * (1 + Pairs);
  const i64 bytes = w.address<F>(4 * kNumbers) - w.address<F>(0);  // that a step reads
  const char* ahead = w.address<F>((first + 4) * w.columns) + kAhead;
  Vec sums[Rows][4] = {};
  const auto step = [&](i64 k, auto inside) __attribute__((always_inline)) {
    UNROLLED for (i64 line = 0; line < bytes; line += 64) fetch(ahead + line);
    ahead += bytes;
    UNROLLED for (int j = 0; j < 4; ++j) {
      const Vec right = words_along<F, Pairs, inside>(w, first + j, k);
      UNROLLED for (int r = 0; r < Rows; ++r) sums[r][j] = plus_product<Pairs>(sums[r][j], load(x + r * x_stride + k), right);
    }
  };
  i64 k = 0;
  for (; first + 4 <= w.rows && k * (1 + Pairs) + kNumbers <= w.columns; k += kLanes) step(k, std::true_type());
  for (; k < words; k += kLanes) step(k, std::false_type());
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int j = 0; j < 4; ++j) to[r][column + j] = sums[r][j];
}

// As `pack` by lines, without filling a whole square of them.
template <bool Pairs>
void copy_lines(Operand a, Span lines, i64 words, float* to, i64 stride) {
  if (!a.rows_are_lines) return pack<Pairs>(a, lines, {0, words}, by_lines(to, stride));
  with_form(a.matrix.form, [=](auto form) {
    const Matrix m = a.matrix;
    for (i64 line = lines.begin; line < lines.end; ++line) {
      float* at = to + (line - lines.begin) * stride;
      i64 k = 0;
      for (; line < m.rows && (k + kLanes) * (1 + Pairs) <= m.columns; k += kLanes) store(at + k, words_along<form, Pairs, true>(m, line, k));
      for (; k < words; k += kLanes) store(at + k, line < m.rows ? words_along<form, Pairs, false>(m, line, k) : Vec{});
    }
  });
}

// For the fewest rows, a vector holds a run of one row's words.
template <bool Pairs>
void multiply_by_dots(Operand a, const Matrix& w, i64 words, const Result c) {
  const i64 stride = round_up(words, 16);
  const auto pack_left = [&](float* x) { copy_lines<Pairs>(a, {0, c.rows}, words, x, stride); };
  with_form(w.form, [&](auto form) {
    in_runs(w, round_up(c.rows, kLanes) * stride, pack_left, [&](const float* x, i64 begin, i64 end) {
      Vec sums[2 * kMostDotted][kLanes];
      for (i64 first = begin; first < end; first += kLanes) {
        for (i64 row = 0; row < c.rows; ++row) c.part(row, first, 1, kLanes).prefetch(0, kLanes);
        for (i64 column = 0; column < kLanes; column += 4)
          for (i64 row = 0, count; row < c.rows; row += count) {
            count = c.rows - row >= kVectors ? kVectors : std::min<i64>(c.rows - row, 2);
            const auto tile = count == 1 ? dot_tile<form, Pairs, 1> : count == 2 ? dot_tile<form, Pairs, 2> : dot_tile<form, Pairs, kVectors>;
            tile(x + row * stride, stride, w, first + column, words, sums + row, column);
          }
        for (i64 row = 0; row < c.rows; ++row)
          each_vector(std::min(kLanes, end - first), VECTOR_BODY(, n) { c.put(sums_of_lanes<kLanes>(sums[row]), row, first, n); });
      }
    });
  });
}

// A strip of the weight's rows as words, and the memory that is to be fetched while they are multiplied.
struct Strip {
  const float* words;
  i64 stride;
  const char* ahead;
  i64 word_bytes;  // how far `ahead` moves for each word of each row
};

// to[weight's row][vector] = the strip times `Vectors` vectors of rows, which are packed as [word][row].
template <bool Pairs, int Vectors>
void broadcast_strip(const float* rows, i64 words, const Strip strip, Vec (*to)[kVectors]) {
  constexpr int kTile = Vectors == 1 ? 12 : Vectors == kVectors ? 6 : 8;
  const char* ahead = strip.ahead;
  for (i64 first = 0; first < kStrip; first += kTile) {
    Vec sums[kTile][Vectors] = {};
    const float *x = rows, *w = strip.words + first * strip.stride;
    for (i64 k = 0; k < words; ++k, ++w, x += Vectors * kLanes, ahead += kTile * strip.word_bytes) {
      fetch(ahead);
      Vec left[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) left[v] = load(x + v * kLanes);
      UNROLLED for (int j = 0; j < kTile; ++j) {
        std::uint32_t word;  // as bits, since a pair may look like a NaN
        std::memcpy(&word, w + j * strip.stride, 4);
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[j][v] = plus_product<Pairs>(sums[j][v], left[v], (Vec)(word + Bits{}));
      }
    }
    UNROLLED for (int j = 0; j < kTile; ++j)
      UNROLLED for (int v = 0; v < Vectors; ++v) to[first + j][v] = sums[j][v];
  }
}

// For more rows, a vector holds one word of several rows. Only those rows and the result are transposed, never the weight.
template <bool Pairs>
void multiply_by_broadcasts(Operand a, const Matrix& w, i64 words, const Result c) {
  static thread_local Scratch strip_scratch;
  constexpr i64 kGroup = kVectors * kLanes;
  const i64 stride = round_up(words, 16);
  const auto rows_from = [&](i64 row) { return std::min(kGroup, round_up(c.rows - row, kLanes)); };
  const auto pack_left = [&](float* x) {
    for (i64 row = 0; row < c.rows; row += kGroup)
      pack<Pairs>(a, {row, std::min(c.rows, row + kGroup)}, {0, words}, by_words(x + row * stride, rows_from(row)));
  };
  const bool holds_words = Pairs ? w.form == kBfloat16 && w.columns % 2 == 0 : w.form == kFloat32;
  in_runs(w, round_up(c.rows, kLanes) * stride, pack_left, [&](const float* x, i64 begin, i64 end) {
    for (i64 first = begin; first < end; first += kStrip) {
      Strip strip;
      if (holds_words && first + kStrip <= end) {
        const float* at = static_cast<const float*>(w.data) + first * words;
        strip = {at, words, reinterpret_cast<const char*>(at + 12 * words) + kAhead, 4};
      } else {
        float* copy = strip_scratch.floats(kStrip * (stride | 16));
        copy_lines<Pairs>({w, true}, {first, first + kStrip}, words, copy, stride | 16);
        with_form(w.form, [&](auto form) {
          strip = {copy, stride | 16, w.address<form>((first + kStrip) * w.columns), w.address<form>(1 + Pairs) - w.address<form>(0)};
        });
      }
      for (i64 row = 0; row < c.rows; row += kGroup) {
        Vec sums[kStrip][kVectors];
        const i64 vectors = rows_from(row) / kLanes;
        const auto multiply = vectors == 1 ? broadcast_strip<Pairs, 1> : vectors == 2 ? broadcast_strip<Pairs, 2>
                              : vectors == 3 ? broadcast_strip<Pairs, std::min(3, kVectors)> : broadcast_strip<Pairs, kVectors>;
        for (i64 i = row; i < std::min(c.rows, row + kGroup); ++i) c.part(i, first, 1, kStrip).prefetch(0, kStrip);
        multiply(x + row * stride, words, strip, sums);
        for (i64 v = 0; v < vectors; ++v)
          each_vector(std::min(kStrip, end - first), VECTOR_BODY(column, n) {
            Vec square[kLanes];
            UNROLLED for (i64 i = 0; i < kLanes; ++i) square[i] = sums[column + i][v];
            transpose(square);
            const i64 top = row + v * kLanes;
            for (i64 i = 0; i < std::min(kLanes, c.rows - top); ++i) c.put(square[i], top + i, first + column, n);
          });
      }
    }
  });
}

template <bool Pairs>
void multiply_in_place(Operand a, Operand b, i64 depth, const Result c) {
  const bool widens = !Pairs && b.matrix.form == kBfloat16;  // which dot products do in registers, at little cost
  (c.rows <= kMostDotted * (1 + widens) ? multiply_by_dots<Pairs> : multiply_by_broadcasts<Pairs>)(a, b.matrix, Pairs ? (depth + 1) / 2 : depth, c);
}

}  // namespace

bool are_few(i64 rows, bool has_slow_pairs) { return rows <= (has_slow_pairs ? kMostDotted : kMostRows); }

void multiply_few_rows(Operand a, Operand b, i64 depth, Result c) { multiply_in_place<false>(a, b, depth, c); }

#if AVX512
void multiply_few_rows_in_bfloat16(Operand a, Operand b, i64 depth, Result c) { multiply_in_place<true>(a, b, depth, c); }
#endif
