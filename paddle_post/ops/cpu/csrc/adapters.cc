// A frozen linear layer with the LoRA adapters of its fused projections. Their As are stacked, and each B is placed in
// its own group of columns of one wider matrix.
#include <memory>

#include "matmul.h"

// `_ADAPTER` in adapters.py has the same fields.
struct Adapter {
  Matrix weight;
  const float *a, *b, *diagonal;  // [groups x rank, inputs], [outputs, rank] and each group's scale, [outputs, groups]
  i64 groups, rank;
  Arithmetic arithmetic;

  i64 width() const { return groups * rank; }
  bool is_narrow() const { return arithmetic != kSingle; }
  std::unique_ptr<float[]> room(i64 rows) const { return std::unique_ptr<float[]>(new float[rows * width()]); }
  Matrix stacked() const { return {a, nullptr, nullptr, kFloat32, width(), weight.columns, 0}; }
  Matrix low(const void* at, i64 rows) const { return {at, nullptr, nullptr, is_narrow() ? kBfloat16 : kFloat32, rows, width(), 0}; }

  Matrix placed(float* to) const {
    const float *from = b, *scales = diagonal;
    const i64 each = rank, count = groups;
    for (i64 row = 0; row < weight.rows; ++row)
      for (i64 group = row * count; group < (row + 1) * count; ++group)
        for (i64 i = 0; i < each; i += kLanes) {
          const i64 n = std::min(kLanes, each - i);
          store(to + group * each + i, load(from + row * each + i, n) * scales[group], n);
        }
    return {to, nullptr, nullptr, kFloat32, weight.rows, width(), 0};
  }

  // c = a b + thin_a thin_b, rounded as the arithmetic is.
  void multiply(const Matrix& left, const Matrix& right, bool turned, Numbers c, const Matrix* thin_a = nullptr,
                const Matrix* thin_b = nullptr) const {
    matmul(&left, false, &right, turned, c.at, false, arithmetic, c.is_bfloat16, is_narrow(), thin_a, thin_b);
  }

  // c = or += a b, with `a` transposed.
  void sum_over_rows(const Matrix& left, const Matrix& right, float* c, bool adds) const {
    matmul(&left, true, &right, false, c, adds, arithmetic, false, false, nullptr, nullptr);
  }
};

// `low` gets the product with the As. Without `y`, that is all.
EXPORT void adapted_forward(const Adapter* adapter, const Matrix* x, void* low, NUMBERS(y)) {
  adapter->multiply(*x, adapter->stacked(), true, {low, adapter->is_narrow()});
  if (!y_at) return;
  const auto room = adapter->room(adapter->weight.rows);
  const Matrix left = adapter->low(low, x->rows), right = adapter->placed(room.get());
  adapter->multiply(*x, adapter->weight, true, AS_NUMBERS(y), &left, &right);
}

// `da` and `db` are added to. Each of the three gradients may be null.
EXPORT void adapted_backward(const Adapter* adapter, const Matrix* x, const void* low, const Matrix* dy, NUMBERS(dx),
                             float* da, float* db) {
  const i64 outputs = adapter->weight.rows, groups = adapter->groups, rank = adapter->rank;
  const auto wide = adapter->room(outputs), room = adapter->room(x->rows);
  const Matrix dlow = adapter->low(room.get(), x->rows), stacked = adapter->stacked();
  adapter->multiply(*dy, adapter->placed(wide.get()), false, {room.get(), adapter->is_narrow()});
  if (da) adapter->sum_over_rows(dlow, *x, da, true);
  if (db) {
    adapter->sum_over_rows(adapter->low(low, x->rows), *dy, wide.get(), false);  // transposed, so that `dy` need not be
    for (i64 row = 0; row < outputs; ++row)
      for (i64 group = 0; group < groups; ++group)
        if (const float scale = adapter->diagonal[row * groups + group])
          for (i64 i = 0; i < rank; ++i) db[row * rank + i] += wide[(group * rank + i) * outputs + row] * scale;
  }
  if (dx_at) adapter->multiply(*dy, adapter->weight, false, AS_NUMBERS(dx), &dlow, &stacked);
}
