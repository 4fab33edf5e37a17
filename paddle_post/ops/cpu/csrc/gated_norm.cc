// The root-mean-square norm of each group of a row, with SiLU of a gate multiplied in before or after it.
#include "matrix.h"

namespace {

constexpr i64 kRowBlock = 32;

// `gated_rms_norm` in recurrence.py gives these fields.
struct Shape {
  i64 rows, width, group, weights, gate_first;
  double epsilon;

  // Fills in the sigmoid of a group's gate and what the norm takes, and returns 1 / its root mean square.
  template <class T>
  float read(const T* x, const T* gate, float* sigmoid, float* input) const {
    Vec squares{};
    each_vector(group, VECTOR_BODY(i, n) {
      const Vec z = load(gate + i, n), s = 1.f / (1.f + exp_lanes(-z));
      const Vec value = gate_first ? load(x + i, n) * z * s : load(x + i, n);
      store(sigmoid + i, s, n), store(input + i, value, n);
      squares += value * value;
    });
    return 1 / std::sqrt(sum_lanes(squares) / group + float(epsilon));
  }
};

}  // namespace

// `gates` has the type of `inputs`. The last two, if given, get them in bfloat16.
EXPORT void gated_norm_forward(const Shape* shape, const void* inputs, const void* gates, i64 is_bfloat16,
                               const float* weight, float* y, std::uint16_t* kept_x, std::uint16_t* kept_gate) {
  const Shape s = *shape;
  with_type(inputs, is_bfloat16, [&](auto x) {
    const auto gate = static_cast<decltype(x)>(gates);
    parallel_blocks(s.rows, kRowBlock, [=](i64 begin, i64 end) {
      std::vector<float> sigmoid(s.group), input(s.group);
      for (i64 at = begin * s.width; at < end * s.width; at += s.group) {
        const float scale = s.read(x + at, gate + at, sigmoid.data(), input.data()), *w = weight + at % s.weights;
        each_vector(s.group, VECTOR_BODY(i, n) {
          const Vec z = load(gate + at + i, n), normed = load(&input[i], n) * scale * load(w + i, n);
          store(y + at + i, s.gate_first ? normed : normed * z * load(&sigmoid[i], n), n);
          if (kept_x) store(kept_x + at + i, load(x + at + i, n), n), store(kept_gate + at + i, z, n);
        });
      }
    });
  });
}

// `dweight` is null for a frozen weight.
EXPORT void gated_norm_backward(const Shape* shape, const void* inputs, const void* gates, i64 is_bfloat16,
                                const float* weight, const float* dy, float* dx, float* dgate, float* dweight) {
  const Shape s = *shape;
  const i64 blocks = dweight ? (s.rows + kRowBlock - 1) / kRowBlock : 0;
  std::vector<float> block_sums(blocks * s.weights);
  with_type(inputs, is_bfloat16, [&](auto x) {
    const auto gate = static_cast<decltype(x)>(gates);
    parallel_blocks(s.rows, kRowBlock, [&, s](i64 begin, i64 end) {
      std::vector<float> sigmoid(s.group), input(s.group);
      for (i64 at = begin * s.width; at < end * s.width; at += s.group) {
        const float scale = s.read(x + at, gate + at, sigmoid.data(), input.data()), *w = weight + at % s.weights;
        float* sums = dweight ? &block_sums[begin / kRowBlock * s.weights + at % s.weights] : nullptr;
        const auto dnormed = VECTOR_BODY(i, n) {
          return s.gate_first ? load(dy + at + i, n) : load(dy + at + i, n) * load(gate + at + i, n) * load(&sigmoid[i], n);
        };
        Vec dot{};
        each_vector(s.group, VECTOR_BODY(i, n) {
          const Vec product = dnormed(i, n) * load(&input[i], n) * scale;
          dot += product * load(w + i, n);
          if (sums) store(sums + i, load(sums + i, n) + product, n);
        });
        const float along_input = sum_lanes(dot) / s.group * scale;
        each_vector(s.group, VECTOR_BODY(i, n) {
          const Vec z = load(gate + at + i, n), open = load(&sigmoid[i], n), value = load(&input[i], n);
          const Vec dinput = (dnormed(i, n) * load(w + i, n) - value * along_input) * scale;
          const Vec dsilu = s.gate_first ? dinput * load(x + at + i, n) : load(dy + at + i, n) * value * scale * load(w + i, n);
          store(dx + at + i, s.gate_first ? dinput * z * open : dinput, n);
          store(dgate + at + i, dsilu * open * (1.f + z * (1.f - open)), n);
        });
      }
    });
  });
  if (dweight) std::fill_n(dweight, s.weights, 0.f);
  for (i64 block = 0; block < blocks; ++block)
    for (i64 i = 0; i < s.weights; ++i) dweight[i] += block_sums[block * s.weights + i];
}
