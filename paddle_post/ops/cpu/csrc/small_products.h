// Products of matrices that fit in a core's cache, and so are not worth packing.
#pragma once

#include "simd.h"

constexpr i64 kStrip = 2 * kLanes;  // the columns that one register tile covers

template <int Rows>
INLINE void multiply_strip(const float* a, i64 a_row, i64 a_step, const float* b, float* c, i64 width, i64 depth,
                           bool add) {
  Vec sums[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    sums[r][0] = add ? load(c + r * width) : Vec{};
    sums[r][1] = add ? load(c + r * width + kLanes) : Vec{};
  }
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; ++k, a += a_step, b += width) {
    const Vec left = load(b), right = load(b + kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      sums[r][0] += a[r * a_row] * left;
      sums[r][1] += a[r * a_row] * right;
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    store(c + r * width, sums[r][0]);
    store(c + r * width + kLanes, sums[r][1]);
  }
}

// c[rows][width] = or += a[rows][depth] b[depth][width]. The strides of `a` are free, so it can be read transposed.
inline void multiply_floats(const float* a, i64 a_row, i64 a_step, const float* b, float* c, i64 rows, i64 width, i64 depth,
                            bool add) {
  for (i64 x = 0; x < width; x += kStrip) {
    i64 r = 0;
    for (; r + 6 <= rows; r += 6)
      multiply_strip<6>(a + r * a_row, a_row, a_step, b + x, c + r * width + x, width, depth, add);
    for (; r + 4 <= rows; r += 4)
      multiply_strip<4>(a + r * a_row, a_row, a_step, b + x, c + r * width + x, width, depth, add);
    for (; r < rows; ++r) multiply_strip<1>(a + r * a_row, a_row, a_step, b + x, c + r * width + x, width, depth, add);
  }
}

// to[j][i] = from[i][j] * factor, in squares of four, which every instruction set can shuffle.
inline void transpose(const float* from, i64 from_width, float* to, i64 to_width, i64 rows, i64 columns,
                      float factor = 1) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const i64 whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (i64 i = 0; i < whole_rows; i += 4)
    for (i64 j = 0; j < whole_columns; j += 4) {
      Four square[4];
      UNROLLED for (int r = 0; r < 4; ++r) square[r] = *(const Four*)(from + (i + r) * from_width + j) * factor;
      UNROLLED for (int round = 0; round < 2; ++round) {
        const Four a = square[0], b = square[1], c = square[2], d = square[3];
        square[0] = Four{a[0], c[0], a[1], c[1]}, square[1] = Four{a[2], c[2], a[3], c[3]};
        square[2] = Four{b[0], d[0], b[1], d[1]}, square[3] = Four{b[2], d[2], b[3], d[3]};
      }
      UNROLLED for (int r = 0; r < 4; ++r) *(Four*)(to + (j + r) * to_width + i) = square[r];
    }
  for (i64 i = 0; i < rows; ++i)
    for (i64 j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[j * to_width + i] = from[i * from_width + j] * factor;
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
