// A causal convolution of each channel by itself, with its bias and SiLU.
#include "matrix.h"

namespace {

constexpr i64 kRowBlock = 16, kChannelBlock = 1024;

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp_lanes(-x)); }

// `_filter` in recurrence.py gives these fields.
struct Filter {
  const float *weight, *bias;  // [channels][taps], and null or [channels]
  i64 channels, taps, silu;
};

template <class T>
INLINE void add_products(float* to, const float* a, const T* b, i64 size) {
  each_vector(size, VECTOR_BODY(i, n) { store(to + i, load(to + i, n) + load(a + i, n) * load(b + i, n), n); });
}

// A filter whose weights are [taps][channels], and then the bias.
struct Taps : Filter {
  std::vector<float> by_tap;

  explicit Taps(const Filter& filter) : Filter(filter), by_tap((taps + 1) * channels) {
    for (i64 channel = 0; channel < channels; ++channel)
      for (i64 tap = 0; tap < taps; ++tap) by_tap[tap * channels + channel] = weight[channel * taps + tap];
    if (bias) std::copy_n(bias, channels, &by_tap[taps * channels]);
  }

  // body(offset, count, the sum before SiLU) over `size` channels from `begin`
  template <class T, class Body>
  INLINE void each_sum(const T* const* window, i64 begin, i64 size, Body body) const {
    const float *weights = by_tap.data() + begin, *biases = weights + taps * channels;
    const auto sums = [=, stride = channels](const T* const* rows, i64 count) __attribute__((always_inline)) {
      each_vector(size, VECTOR_BODY(i, n) {
        Vec sum = load(biases + i, n);
        for (i64 tap = 0; tap < count; ++tap) sum += load(weights + tap * stride + i, n) * load(rows[tap] + begin + i, n);
        body(i, n, sum);
      });
    };
    if (taps != 4) return sums(window, taps);
    const T* const four[] = {window[0], window[1], window[2], window[3]};  // the usual number, which stays in registers
    sums(four, 4);
  }

  template <class T>
  void convolve(const T* const* window, float* y) const {
    each_sum(window, 0, channels, [=, silu = silu](i64 i, i64 n, Vec sum) __attribute__((always_inline)) {
      store(y + i, silu ? sum * sigmoid(sum) : sum, n);
    });
  }
};

// The rows that `ForestSegments.windows` numbers: the tokens', and then those of the initial states or else `spare`.
template <class T>
struct Rows {
  T *x, *initial, *spare;
  i64 tokens, channels;

  T* operator[](i64 row) const {
    return row < tokens ? x + row * channels : initial ? initial + (row - tokens) * channels : spare;
  }
};

}  // namespace

// `initial` is null, or has the type of `input`. `kept`, if given, gets the input in bfloat16.
EXPORT void conv_forward(const Filter* filter, const void* input, const void* initial, i64 is_bfloat16,
                         const std::int32_t* windows, i64 tokens, float* y, std::uint16_t* kept) {
  const Taps conv(*filter);
  const i64 channels = conv.channels, taps = conv.taps;
  const std::vector<float> zeros(channels);
  with_type(input, is_bfloat16, [&](auto x) {
    using Row = decltype(x);
    const Rows<std::remove_pointer_t<Row>> rows{x, Row(initial), Row(zeros.data()), tokens, channels};
    parallel_blocks(tokens, kRowBlock, [&](i64 begin, i64 end) {
      std::vector<Row> window(taps);
      for (i64 token = begin; token < end; ++token) {
        for (i64 tap = 0; tap < taps; ++tap) window[tap] = rows[windows[token * taps + tap]];
        conv.convolve(window.data(), y + token * channels);
        const i64 at = token * channels;
        if (kept) each_vector(channels, VECTOR_BODY(i, n) { store(kept + at + i, load(x + at + i, n), n); });
      }
    });
  });
}

// Threads divide the channels, since many tokens may read one ancestor. `dinitial` is null or zeros. `dtaps` is null,
// or zeros that get the gradient of `Taps::by_tap`.
EXPORT void conv_backward(const Filter* filter, const void* input, const void* initial, i64 is_bfloat16,
                          const std::int32_t* windows, i64 tokens, const float* dy, float* dx, float* dinitial,
                          float* dtaps) {
  const Taps conv(*filter);
  const i64 channels = conv.channels, taps = conv.taps;
  std::vector<float> zeros(channels), unused(channels);
  const Rows<float> grads{dx, dinitial, unused.data(), tokens, channels};
  with_type(input, is_bfloat16, [&](auto x) {
    using Row = decltype(x);
    const Rows<std::remove_pointer_t<Row>> rows{x, Row(initial), Row(zeros.data()), tokens, channels};
    const i64 block = std::clamp<i64>(round_up(channels / thread_count, 16), 16, kChannelBlock);
    parallel_blocks(channels, block, [&](i64 begin, i64 end) {
      std::vector<Row> window(taps);
      float dsum[kChannelBlock];
      const i64 size = end - begin;
      for (i64 token = 0; token < tokens; ++token) {
        const float* from = dy + token * channels + begin;
        const i64 ahead = std::min(token + 1, tokens - 1) * channels + begin;
        for (i64 tap = 0; tap < taps; ++tap) window[tap] = rows[windows[token * taps + tap]];
        const auto of_sum = [=, &dsum, silu = conv.silu](i64 i, i64 n, Vec sum) __attribute__((always_inline)) {
          __builtin_prefetch(x + ahead + i), __builtin_prefetch(dy + ahead + i), __builtin_prefetch(dx + ahead + i, 1);
          const Vec gate = silu ? sigmoid(sum) : splat(1);
          store(dsum + i, load(from + i, n) * gate * (1.f + sum * (1.f - gate)), n);
        };
        conv.each_sum(window.data(), begin, size, of_sum);
        std::fill_n(grads[token] + begin, size, 0.f);
        for (i64 tap = 0; tap < taps; ++tap) {
          add_products(grads[windows[token * taps + tap]] + begin, dsum, &conv.by_tap[tap * channels + begin], size);
          if (dtaps) add_products(dtaps + tap * channels + begin, dsum, window[tap] + begin, size);
        }
        for (i64 i = 0; dtaps && i < size; ++i) dtaps[taps * channels + begin + i] += dsum[i];
      }
    });
  });
}

// One token for each row. A slot of `pool` is the last inputs, oldest first.
EXPORT void conv_step(const Filter* filter, const float* x, float* y, i64 rows, float* pool, const std::int32_t* reads,
                      const std::int32_t* writes) {
  const Taps conv(*filter);
  const i64 channels = conv.channels, held = conv.taps - 1;
  parallel_for(rows, [&](i64 row) {
    std::vector<const float*> window(conv.taps, x + row * channels);
    for (i64 tap = 0; tap < held; ++tap) window[tap] = pool + (reads[row] * held + tap) * channels;
    conv.convolve(window.data(), y + row * channels);
    for (i64 tap = 0; tap < held; ++tap) std::copy_n(window[tap + 1], channels, pool + (writes[row] * held + tap) * channels);
  });
}
