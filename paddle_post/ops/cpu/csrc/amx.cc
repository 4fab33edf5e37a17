// Products of bfloat16 matrices in the tile registers of Intel's AMX, each of which holds 16 lines of 16 words.
//
// Tiles 0 to 3 sum a square of 32 by 32, tiles 4 and 5 hold the left operand, and 6 and 7 the right one.
#include "amx.h"

#if AMX
#include <sys/syscall.h>
#include <unistd.h>

namespace {

constexpr i64 kSide = 16, kSquare = 2 * kSide, kTileFloats = kSide * kSide;
constexpr i64 kPanelFloats = 1 << 17;  // of the right operand, which stay in the second-level cache
constexpr i64 kWords = 1024;           // at most, in a panel
constexpr i64 kFewRows = 128;          // up to which transposing the result costs less than transposing a weight

// A thread may use the tiles while it holds one of these.
struct Tiles {
  Tiles() {
    struct alignas(64) {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }
};

#define LOAD(tile, from, stride) asm volatile("tileloadd (%0,%1,4), %%tmm" #tile ::"r"(from), "r"(i64(stride)) : "memory")
#define STREAM(tile, from, stride) asm volatile("tileloaddt1 (%0,%1,4), %%tmm" #tile ::"r"(from), "r"(i64(stride)) : "memory")
#define STORE(tile, to, stride) asm volatile("tilestored %%tmm" #tile ", (%0,%1,4)" ::"r"(to), "r"(i64(stride)) : "memory")
#define ADD_PRODUCT(sum, left, right) asm volatile("tdpbf16ps %tmm" #right ", %tmm" #left ", %tmm" #sum)

// Up to 32 lines of an operand, as tiles.
struct Strip {
  const float* at;
  i64 stride;  // between a tile's rows
  i64 half;    // from the first 16 lines to the others
  i64 step;    // from 16 words to the next 16
  i64 lines;
};

// Prefetches memory a little at each step, so that it arrives before it is needed.
struct Prefetch {
  const char *at = nullptr, *end = nullptr;
  i64 lines_a_step = 0;

  INLINE void step() {
    for (i64 i = 0; i < lines_a_step && at < end; ++i, at += 64) __builtin_prefetch(at, 0, 2);
  }
};

template <bool Tall, bool Wide>
void multiply_square(Strip a, Strip b, i64 words, float* sums, Prefetch& ahead, const Result& c) {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  Prefetch prefetch = ahead;
  for (i64 k = 0, row = 0; k < words; k += kSide, a.at += a.step, b.at += b.step) {
    LOAD(4, a.at, a.stride);
    STREAM(6, b.at, b.stride);
    ADD_PRODUCT(0, 4, 6);
    if (Wide) {
      STREAM(7, b.at + b.half, b.stride);
      ADD_PRODUCT(1, 4, 7);
    }
    if (Tall) {
      LOAD(5, a.at + a.half, a.stride);
      ADD_PRODUCT(2, 5, 6);
      if (Wide) ADD_PRODUCT(3, 5, 7);
    }
    prefetch.step();
    for (const i64 last = std::min(row + 2, c.rows); row < last; ++row) c.prefetch(row, kSquare);
  }
  ahead = prefetch;
  STORE(0, sums, kSquare);
  if (Wide) STORE(1, sums + kSide, kSquare);
  if (Tall) STORE(2, sums + kSide * kSquare, kSquare);
  if (Tall && Wide) STORE(3, sums + kSide * kSquare + kSide, kSquare);
}

// `c` is at most a square. With `turned`, the lines of `a` are its columns.
void add_square(Strip a, Strip b, i64 words, Prefetch& ahead, const Result c, bool turned = false) {
  alignas(64) float sums[kSquare * kSquare], turned_sums[kSquare * kSquare];
  const auto multiply = a.lines > kSide ? (b.lines > kSide ? multiply_square<true, true> : multiply_square<true, false>)
                                        : (b.lines > kSide ? multiply_square<false, true> : multiply_square<false, false>);
  multiply(a, b, words, sums, ahead, c);
  for (i64 y = 0; turned && y < a.lines; y += kSide)
    for (i64 x = 0; x < b.lines; x += kSide) {
      Vec square[kSide];
      UNROLLED for (i64 i = 0; i < kSide; ++i) square[i] = load(sums + (y + i) * kSquare + x);
      store_square(square, turned_sums + x * kSquare + y, kSquare, true);
    }
  const float* from = turned ? turned_sums : sums;
  for (i64 r = 0; r < c.rows; ++r)
    each_vector(c.columns, VECTOR_BODY(x, n) { c.put(load(from + r * kSquare + x), r, x, n); });
}

// Each tile is contiguous, and each 16 lines follow one another along the depth.
struct Packed {
  float* at;
  i64 words;

  Packed(Scratch& scratch, i64 lines, i64 depth_words) : words(round_up(depth_words, kSide)) {
    at = scratch.floats(round_up(lines, kSide) * words);
  }
  void fill(Operand from, Span lines, Span word_span, i64 first_line, bool by_line) const {
    pack<true>(from, lines, word_span, {at + first_line * words, kSide, by_line, kSide * words, kTileFloats});
  }
  Strip strip(i64 line, i64 lines, i64 word = 0) const {
    return {at + line * words + word * kSide, kSide, kSide * words, kTileFloats, std::min(lines - line, kSquare)};
  }
};

Prefetch spread(const void* at, i64 bytes, i64 steps) {
  return {static_cast<const char*>(at), static_cast<const char*>(at) + bytes, (bytes / 64 + steps - 1) / steps};
}

void multiply_many_rows(Operand a, Operand b, i64 words, const Result c) {
  static thread_local Scratch left_scratch, panel_scratch;
  const Packed left(left_scratch, c.rows, words);
  parallel_blocks(c.rows, 64, [&](i64 begin, i64 end) { left.fill(a, {begin, end}, {0, words}, begin, true); });
  const i64 blocks = (words + kWords - 1) / kWords, block = round_up((words + blocks - 1) / blocks, kSide);
  // Each thread takes the same number of panels. Threads share a panel's rows only where panels would be too narrow.
  const i64 parts = std::clamp<i64>(thread_count * 4 * kSquare / round_up(c.columns, kSquare), 1, std::min<i64>(thread_count, c.rows / 96 + 1));
  const i64 panels = round_up((c.columns * block + kPanelFloats - 1) / kPanelFloats, (thread_count + parts - 1) / parts);
  const auto share = [](i64 size, i64 index, i64 count) {
    const i64 squares = (size + kSquare - 1) / kSquare;
    return Span{squares * index / count * kSquare, std::min(size, squares * (index + 1) / count * kSquare)};
  };
  parallel_for(panels * parts, [&](i64 task) {
    const Span columns = share(c.columns, task / parts, panels), rows = share(c.rows, task % parts, parts);
    if (columns.size() <= 0) return;
    const Tiles tiles;
    for (i64 first = 0; first < words; first += block) {
      const Span word_span{first, std::min(words, first + block)};
      const Packed panel(panel_scratch, columns.size(), word_span.size());
      panel.fill(b, columns, word_span, 0, false);
      const i64 steps = panel.words / kSide * ((columns.size() + kSquare - 1) / kSquare);
      for (i64 row = rows.begin; row < rows.end; row += kSquare) {
        const Strip strip = left.strip(row, rows.end, first);
        Prefetch ahead = blocks > 1 ? Prefetch{} : spread(strip.at + 2 * strip.half, 8 * strip.half, steps);
        for (i64 x = 0; x < columns.size(); x += kSquare) {
          const Strip right = panel.strip(x, columns.size());
          add_square(strip, right, word_span.size(), ahead,
                     c.part(row, columns.begin + x, strip.lines, right.lines).step(first == 0, word_span.end == words));
        }
      }
    }
  });
}

// The weight's rows go on the left, where a bfloat16 weight is read in place, at the speed of memory.
void multiply_few_rows(Operand a, Operand b, i64 words, const Result c) {
  static thread_local Scratch rows_scratch, weight_scratch;
  const Packed rows(rows_scratch, c.rows, words);
  parallel_blocks(c.rows, kSquare, [&](i64 begin, i64 end) { rows.fill(a, {begin, end}, {0, words}, begin, false); });
  const Matrix& w = b.matrix;
  const i64 steps = rows.words / kSide * ((c.rows + kSquare - 1) / kSquare);
  const i64 share = round_up((c.columns + thread_count - 1) / thread_count, kSquare);
  parallel_blocks(c.columns, std::min<i64>(share, 1024), [&](i64 begin, i64 end) {
    const Tiles tiles;
    const Packed copy(weight_scratch, kSquare, words);
    for (i64 line = begin; line < end; line += kSquare) {
      Strip strip = copy.strip(0, end - line);
      Prefetch ahead;
      if (w.form == kBfloat16 && w.columns % kSquare == 0 && strip.lines % kSide == 0) {
        strip = {static_cast<const float*>(w.data) + line * words, words, kSide * words, kSide, strip.lines};
        ahead = spread(strip.at + kSquare * words, kSquare * words * 4, steps);
      } else {
        copy.fill(b, {line, line + strip.lines}, {0, words}, 0, true);
      }
      for (i64 row = 0; row < c.rows; row += kSquare) {
        const Strip right = rows.strip(row, c.rows);
        add_square(strip, right, words, ahead, c.part(row, line, right.lines, strip.lines), true);
      }
    }
  });
}

}  // namespace

void multiply_in_amx(Operand a, Operand b, i64 depth, Result c) {
  (c.rows <= kFewRows && b.rows_are_lines ? multiply_few_rows : multiply_many_rows)(a, b, (depth + 1) / 2, c);
}

// For operands that fit in the cache.
void multiply_in_amx_on_one_thread(Operand a, Operand b, i64 depth, const Result c) {
  static thread_local Scratch left_scratch, right_scratch;
  const Span words{0, (depth + 1) / 2};
  const Packed left(left_scratch, c.rows, words.end), right(right_scratch, c.columns, words.end);
  left.fill(a, {0, c.rows}, words, 0, true);
  right.fill(b, {0, c.columns}, words, 0, false);
  const Tiles tiles;
  Prefetch nothing;
  for (i64 row = 0; row < c.rows; row += kSquare)
    for (i64 x = 0; x < c.columns; x += kSquare) {
      const Strip rows = left.strip(row, c.rows), columns = right.strip(x, c.columns);
      add_square(rows, columns, words.end, nothing, c.part(row, x, rows.lines, columns.lines));
    }
}

// Linux grants the tile registers only to a process that requests them, and refuses where the CPU has none.
EXPORT int request_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
EXPORT int request_amx() { return 0; }
#endif
