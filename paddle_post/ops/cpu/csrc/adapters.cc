// The B factors of fused projections' adapters, each placed in its own columns of one wider matrix.
// `b` is [rows, rank], and `diagonal` [rows, groups] scales it for each group of columns.
#include "simd.h"

EXPORT void place_factor(const float* b, const float* diagonal, float* placed, i64 rows, i64 groups, i64 rank) {
  for (i64 row = 0; row < rows; ++row)
    for (i64 group = row * groups; group < (row + 1) * groups; ++group)
      for (i64 i = 0; i < rank; ++i) placed[group * rank + i] = b[row * rank + i] * diagonal[group];
}

// `turned` is the wider matrix's gradient, transposed.
EXPORT void add_factor_gradient(const float* turned, const float* diagonal, float* db, i64 rows, i64 groups, i64 rank) {
  for (i64 row = 0; row < rows; ++row)
    for (i64 group = 0; group < groups; ++group)
      if (const float scale = diagonal[row * groups + group])
        for (i64 i = 0; i < rank; ++i) db[row * rank + i] += turned[(group * rank + i) * rows + row] * scale;
}
