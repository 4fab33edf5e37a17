// Matrix products in vector registers.
#include "matmul.h"

#include <chrono>

#include "few_rows.h"
#include "operands.h"

namespace {

constexpr i64 kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile of the result, which stays in registers
constexpr i64 kPanel = 64;     // columns of the right operand, packed as [word][column] into the second-level cache
constexpr i64 kWords = 1024;   // at most, in a panel
constexpr i64 kShare = 96;     // rows, the fewest that are worth packing a panel for

struct Product {
  Operand a, b;
  i64 depth;
};

// Rows of the left operand, and the panel that they are multiplied by.
struct Term {
  const float* left;
  i64 stride;
  const float* panel;
  i64 words;
};

// A tile sums a product and an adapter's thin one, so that its result is written once.
using Terms = Term[2];

template <bool Pairs, int Rows, int Vectors>
void multiply_tile(const Terms& terms, i64 row, i64 column, const Result& whole) {
  Vec sums[Rows][Vectors] = {};
  const Result c = whole.part(row, column, whole.rows - row, whole.columns - column);
  UNROLLED for (int r = 0; r < Rows; ++r) c.prefetch(r, Vectors * kLanes);
#pragma GCC unroll 1
  for (const Term& term : terms) {
    const float *rows[Rows], *b = term.panel + column;
    UNROLLED for (int r = 0; r < Rows; ++r) rows[r] = term.left + (row + std::min<i64>(r, c.rows - 1)) * term.stride;
#pragma GCC unroll 2
    for (i64 k = 0; k < term.words; ++k, b += kPanel) {
      Vec right[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        std::uint32_t word;  // as bits, since a pair may look like a NaN
        std::memcpy(&word, rows[r] + k, 4);
        const Vec left = (Vec)(word + Bits{});
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = plus_product<Pairs>(sums[r][v], left, right[v]);
      }
    }
  }
  if (c.rows >= Rows && c.columns >= Vectors * kLanes) {
    UNROLLED for (int r = 0; r < Rows; ++r) c.put_row<Pairs, Vectors>(sums[r], r);
    return;
  }
  Vec edge[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) edge[r][v] = sums[r][v];
  for (i64 r = 0; r < std::min<i64>(Rows, c.rows); ++r)
    each_vector(std::min(c.columns, Vectors * kLanes), VECTOR_BODY(x, n) { c.put(edge[r][x / kLanes], r, x, n); });
}

template <bool Pairs, int Rows>
void multiply_strip(const Terms& terms, i64 row, const Result& c) {
  for (i64 column = 0; column < c.columns; column += kVectors * kLanes) {
    const auto tile = c.columns - column <= kLanes       ? multiply_tile<Pairs, Rows, 1>
                      : c.columns - column <= 2 * kLanes ? multiply_tile<Pairs, Rows, 2>
                                                         : multiply_tile<Pairs, Rows, kVectors>;
    tile(terms, row, column, c);
  }
}

void round_in_place(float* x, i64 size) {
  for (i64 i = 0; i < size; i += kLanes) store(x + i, nearest_bfloat16(load(x + i)));
}

thread_local Scratch shared_scratch, thin_scratch, own_scratch;

template <Arithmetic A>
i64 words_in(i64 depth) { return A == kPairs ? (depth + 1) / 2 : depth; }

// An odd number of cache lines, so that rows don't evict one another.
i64 stride_of(i64 words) { return round_up(words, 16) | 16; }

// Equal parts of the depth, each of which fits in a panel.
i64 block_of(i64 words) {
  const i64 blocks = (words + kWords - 1) / kWords;
  return round_up((words + blocks - 1) / blocks, kLanes);
}

Span panel_columns(i64 index, const Result& c) { return {index * kPanel, std::min(c.columns, (index + 1) * kPanel)}; }

template <Arithmetic A>
void pack_rows(Operand a, Span rows, Span words, float* to, i64 stride) {
  pack<A == kPairs>(a, rows, words, by_lines(to, stride));
  if (A == kRoundedSingle && a.matrix.form != kBfloat16) round_in_place(to, rows.size() * stride);
}

template <Arithmetic A>
void pack_panel(Operand b, Span columns, Span words, float* to) {
  pack<A == kPairs>(b, columns, words, by_words(to, kPanel));
  if (A == kRoundedSingle && b.matrix.form != kBfloat16) round_in_place(to, words.size() * kPanel);
}

// The left operand as rows of words, without a panel yet. It is read in place if it already is that.
template <Arithmetic A>
Term left_of(const Product& p, i64 rows, Scratch& scratch) {
  const i64 words = words_in<A>(p.depth), stride = stride_of(words);
  const Form form = p.a.matrix.form;
  if (p.a.rows_are_lines && (A == kPairs ? form == kBfloat16 && p.depth % 2 == 0 : A == kSingle && form == kFloat32))
    return {static_cast<const float*>(p.a.matrix.data), words, nullptr, words};
  float* packed = scratch.floats(round_up(rows, kLanes) * stride);
  parallel_blocks(rows, round_up(8192 / stride + 1, 64), [&](i64 begin, i64 end) {
    pack_rows<A>(p.a, {begin, end}, {0, words}, packed + begin * stride, stride);
  });
  return {packed, stride, nullptr, words};
}

template <bool Pairs>
void multiply_rows(const Terms& terms, i64 first, const Result& c) {
  for (i64 row = first; row < c.rows; row += kRows) {
    const i64 count = c.rows - row;
    (count > 4 ? multiply_strip<Pairs, kRows> : count > 2 ? multiply_strip<Pairs, 4> : multiply_strip<Pairs, 2>)(terms, row, c);
  }
}

// Every thread reads the left operand, and packs panels of the right one for itself.
template <Arithmetic A>
void multiply_by_panels(const Product& main, const Product* thin, const Result c) {
  const Term left = left_of<A>(main, c.rows, shared_scratch), thin_left = thin ? left_of<A>(*thin, c.rows, thin_scratch) : Term{};
  const i64 words = left.words, block = block_of(words), panels = (c.columns + kPanel - 1) / kPanel;
  // Threads share the rows of the last panels, so that they end together. They share no more, since each has to pack.
  const i64 shared = std::min<i64>(panels, thread_count), whole = panels - shared;
  const i64 parts = thread_count > 1 ? std::min(std::max<i64>(4, 2 * thread_count / shared), c.rows / kShare + 1) : 1;
  const i64 part_rows = round_up((c.rows + parts - 1) / parts, kRows);
  parallel_for(whole + shared * parts, [&](i64 task) {
    const i64 index = task < whole ? task : whole + (task - whole) % shared, part = (task - whole) / shared;
    const Span columns = panel_columns(index, c);
    const Span rows = task < whole ? Span{0, c.rows} : Span{part * part_rows, std::min(c.rows, (part + 1) * part_rows)};
    if (rows.size() <= 0) return;
    float* panel = own_scratch.floats((kWords + round_up(thin_left.words, kLanes)) * kPanel);
    for (i64 first = 0; first < words; first += block) {
      const bool is_last = first + block >= words;
      const Span span{first, std::min(words, first + block)};
      pack_panel<A>(main.b, columns, span, panel);
      Terms terms = {{left.left + first, left.stride, panel, span.size()}, {}};
      if (thin && is_last) {
        pack_panel<A>(thin->b, columns, {0, thin_left.words}, panel + block * kPanel);
        terms[1] = {thin_left.left, thin_left.stride, panel + block * kPanel, thin_left.words};
      }
      multiply_rows<A == kPairs>(terms, rows.begin, c.part(0, columns.begin, rows.end, columns.size()).step(first == 0, is_last));
    }
  });
}

// The reverse, for a left operand that is the larger and has to be transposed, as in a weight's gradient.
template <Arithmetic A>
void multiply_by_rows(const Product& p, const Result c) {
  const i64 words = words_in<A>(p.depth), block = block_of(words), stride = stride_of(block);
  const i64 panels = (c.columns + kPanel - 1) / kPanel, panel_floats = round_up(words, kLanes) * kPanel;
  float* right = shared_scratch.floats(panels * panel_floats);
  parallel_for(panels, [&](i64 index) { pack_panel<A>(p.b, panel_columns(index, c), {0, words}, right + index * panel_floats); });
  parallel_blocks(c.rows, kShare, [&](i64 begin, i64 end) {
    float* left = own_scratch.floats(kShare * stride);
    for (i64 first = 0; first < words; first += block) {
      const Span span{first, std::min(words, first + block)};
      pack_rows<A>(p.a, {begin, end}, span, left, stride);
      for (i64 index = 0; index < panels; ++index) {
        const Span columns = panel_columns(index, c);
        multiply_rows<A == kPairs>({{left, stride, right + index * panel_floats + first * kPanel, span.size()}, {}}, 0,
                                   c.part(begin, columns.begin, end - begin, columns.size()).step(first == 0, span.end == words));
      }
    }
  });
}

template <Arithmetic A>
void multiply(const Product& main, const Product* thin, const Result c) {
  const bool by_rows = !main.a.rows_are_lines && !thin && c.rows >= std::max<i64>(c.columns, 3 * kShare * thread_count);
  by_rows ? multiply_by_rows<A>(main, c) : multiply_by_panels<A>(main, thin, c);
}

void multiply(Arithmetic arithmetic, const Product& main, const Product* thin, Result c) {
  const bool in_bfloat16 = arithmetic != kSingle;
  const bool few = main.b.rows_are_lines && are_few(c.rows, arithmetic == kRoundedSingle);
  if (thin && (few || arithmetic == kAmx)) {
    multiply(arithmetic, main, nullptr, c.step(true, false));
    return multiply(arithmetic, *thin, nullptr, c.step(false, true));
  }
#if AMX
  if (arithmetic == kAmx) return multiply_in_amx(main.a, main.b, main.depth, c);
#endif
#if AVX512
  if (in_bfloat16 && few) return multiply_few_rows_in_bfloat16(main.a, main.b, main.depth, c);
  if (in_bfloat16) return (arithmetic == kPairs ? multiply<kPairs> : multiply<kRoundedSingle>)(main, thin, c);
#endif
  few ? multiply_few_rows(main.a, main.b, main.depth, c) : multiply<kSingle>(main, thin, c);
}

// Of a burst of independent multiplications.
template <bool Pairs>
double seconds_to_multiply() {
  Vec sums[16] = {}, factor{};
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < 2000; ++i)
    UNROLLED for (Vec& sum : sums) {
#if AVX512
      asm volatile("" : "+v"(sum), "+v"(factor));  // or the compiler would fold the loop
      sum = plus_product<Pairs>(sum, factor, factor);
#endif
    }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

}  // namespace

EXPORT void matmul(const Matrix* a, i64 a_transposed, const Matrix* b, i64 b_transposed, void* c, i64 adds,
                   Arithmetic arithmetic, i64 c_is_bfloat16, i64 rounds, const Matrix* thin_a, const Matrix* thin_b) {
  const auto product = [=](const Matrix* left, const Matrix* right) {
    return Product{{*left, !a_transposed}, {*right, bool(b_transposed)}, a_transposed ? left->rows : left->columns};
  };
  const Product main = product(a, b), thin = thin_a ? product(thin_a, thin_b) : main;
  const i64 rows = a_transposed ? a->columns : a->rows, columns = b_transposed ? b->rows : b->columns;
  Result result{static_cast<float*>(c), columns, rows, columns, bool(adds), bool(rounds)};
  if (c_is_bfloat16) result.narrow = static_cast<std::uint16_t*>(c);
  // Room for partial sums would fragment the heap even if it stayed untouched.
  const bool is_one_step = arithmetic == kPairs && main.depth <= 2 * kWords && !(thin_a && are_few(rows, false));
  const std::unique_ptr<float[]> sums(c_is_bfloat16 && !is_one_step ? new float[rows * columns] : nullptr);
  if (sums) result.at = sums.get();
  multiply(arithmetic, main, thin_a ? &thin : nullptr, result);
}

// How many times as fast as float32 this core multiplies pairs of bfloat16s. The best burst of each is undisturbed.
EXPORT void speed_of_pairs(double* ratio) {
  double pairs = INFINITY, singles = INFINITY;
  for (int burst = 0; burst < 100; ++burst)
    pairs = std::min(pairs, seconds_to_multiply<true>()), singles = std::min(singles, seconds_to_multiply<false>());
  *ratio = 2 * singles / pairs;
}
