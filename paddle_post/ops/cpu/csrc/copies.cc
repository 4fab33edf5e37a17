// Kernels that move rows or columns of activations, and may change their type on the way.
#include "matrix.h"

constexpr i64 kRowBlock = 32;

// y[row] = the sum over j of weights[row][j] x[picked[row][j]]. Without weights they are 1.
EXPORT void sum_rows(NUMBERS(x), const std::int32_t* picked, const float* weights, NUMBERS(y), i64 rows, i64 each, i64 width) {
  const Numbers y = AS_NUMBERS(y);
  with_type(x_at, x_is_bfloat16, [&](auto x) {
    parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row)
        each_vector(width, VECTOR_BODY(i, n) {
          Vec sum{};
          for (i64 j = row * each; j < (row + 1) * each; ++j)
            sum += load(x + picked[j] * width + i, n) * (weights ? weights[j] : 1.f);
          y.write(row * width + i, sum, n);
        });
    });
  });
}

// products[row][j] = x[picked[row][j]] . others[row]
EXPORT void row_products(NUMBERS(x), const std::int32_t* picked, const float* others, float* products, i64 rows, i64 each,
                         i64 width) {
  const Numbers x = AS_NUMBERS(x);
  parallel_blocks(rows * each, kRowBlock, [=](i64 begin, i64 end) {
    for (i64 j = begin; j < end; ++j) {
      const float* other = others + j / each * width;
      Vec sum{};
      each_vector(width, VECTOR_BODY(i, n) { sum += x.read(picked[j] * width + i, n) * load(other + i, n); });
      products[j] = sum_lanes(sum);
    }
  });
}

// `_move` in columns.py gives these fields.
struct Section {
  float* at;  // its first number in its part
  i64 stride, width;
};

// Copies the sections, which lie side by side in `whole`, to their parts. With `joins` it copies them back.
EXPORT void move_columns(NUMBERS(whole), const Section* sections, i64 count, i64 rows, i64 width, i64 joins) {
  parallel_blocks(rows, kRowBlock, [=](i64 begin, i64 end) {
    Numbers whole = AS_NUMBERS(whole).from(begin * width);
    for (i64 row = begin; row < end; ++row)
      for (const Section* section = sections; section < sections + count; whole = whole.from(section++->width)) {
        float* part = section->at + row * section->stride;
        if (joins) each_vector(section->width, VECTOR_BODY(i, n) { whole.write(i, load(part + i, n), n); });
        else each_vector(section->width, VECTOR_BODY(i, n) { store(part + i, whole.read(i, n), n); });
      }
  });
}
