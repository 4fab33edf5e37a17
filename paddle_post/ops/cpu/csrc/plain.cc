// Sums, scalings and lookups, which give the same bits as Paddle's.
#include "matrix.h"

// y = x * scale + other. `other` may be null, and with an `other_stride` of 0 it is one row.
EXPORT void scale_and_add(const float* x, double scale, const float* other, i64 other_stride, float* y, i64 rows, i64 width) {
  parallel_blocks(rows, 1 + (1 << 16) / width, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row)
      each_vector(width, VECTOR_BODY(i, n) {
        const Vec scaled = load(x + row * width + i, n) * float(scale);
        store(y + row * width + i, other ? scaled + load(other + row * other_stride + i, n) : scaled, n);
      });
  });
}

// A token that the table lacks gets NaN.
EXPORT void look_up(const std::int32_t* tokens, const void* table, i64 is_bfloat16, i64 table_rows, float* y, i64 rows, i64 width) {
  with_type(table, is_bfloat16, [=](auto* from) {
    for (i64 row = 0; row < rows; ++row)
      each_vector(width, VECTOR_BODY(i, n) {
        const bool is_held = 0 <= tokens[row] && tokens[row] < table_rows;
        store(y + row * width + i, is_held ? load(from + tokens[row] * width + i, n) : splat(NAN), n);
      });
  });
}
