// AdamW in one pass. kernels/moment_codes.py describes the 8-bit moments.
#include "simd.h"

namespace {

template <class To, class From>
INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
INLINE std::int32_t bits_of(float x) { return same_bits<std::int32_t>(x); }
INLINE float float_of(std::int32_t bits) { return same_bits<float>(bits); }

template <int Dropped, int Lowest, int Highest>
struct CodeField {
  std::int32_t dither;
  explicit CodeField(double share) : dither(share * (1 << Dropped)) {}
  INLINE int of(float x) const { return std::min(std::max(((bits_of(x) + dither) >> Dropped) - Lowest, 0), Highest); }
  INLINE float value(int field) const { return float_of(((field & Highest) + Lowest) << Dropped); }
};

struct CodedMoments {
  static constexpr float kRatioOffset = 0.0625f;
  std::int16_t* __restrict codes;
  CodeField<20, (127 - 4) << 3, 63> ratio;
  CodeField<21, (127 - 104) << 2, 511> square;

  INLINE float second(i64 i) const { return square.value(codes[i]); }
  INLINE float first(i64 i) const {
    return std::copysign((ratio.value(codes[i] >> 9) - kRatioOffset) * std::sqrt(second(i)), float(codes[i]));
  }
  INLINE void set(i64 i, float m, float v) const {
    const int field = square.of(v);
    codes[i] = (m < 0) << 15 | ratio.of(std::abs(m) / std::sqrt(square.value(field)) + kRatioOffset) << 9 | field;
  }
};

struct WholeMoments {
  float *__restrict firsts, *__restrict seconds;

  INLINE float first(i64 i) const { return firsts[i]; }
  INLINE float second(i64 i) const { return seconds[i]; }
  INLINE void set(i64 i, float m, float v) const { firsts[i] = m, seconds[i] = v; }
};

}  // namespace

struct Bytes {
  char* start;
  i64 count;
};

// The threads take long runs of the spans, laid end to end, so that two seldom wait for the same huge page.
EXPORT void clear(const Bytes* spans, i64 count) {
  i64 total = 0;
  for (i64 i = 0; i < count; ++i) total += spans[i].count;
  parallel_blocks(total, std::clamp<i64>(total / thread_count + 1, 1 << 20, 1 << 25), [=](i64 begin, i64 end) {
    for (const Bytes* span = spans; end > 0; begin -= span->count, end -= span->count, ++span) {
      const i64 from = std::max<i64>(begin, 0), to = std::min(end, span->count);
      if (from < to) std::memset(span->start + from, 0, to - from);
    }
  });
}

// With a `remainder` the weights are bfloat16, and a master's bits are (weight << 16) + remainder.
// Without `moment2`, `moment1` has the codes of both moments.
EXPORT void adamw(void* weights, std::int16_t* __restrict remainder, const float* __restrict grad, void* moment1,
                  float* moment2, i64 size, double grad_scale, double new_share1, double new_share2, double epsilon,
                  double kept, double step_size, double moment2_root_scale, double dither1, double dither2) {
  const float scale = grad_scale, b1 = 1 - new_share1, b2 = 1 - new_share2, new1 = new_share1, new2 = new_share2;
  const float eps = epsilon, keep = kept, step = step_size, root_scale = moment2_root_scale;
  const auto run = [=](auto moments) {
    parallel_blocks(size, 1 << 16, [=](i64 begin, i64 end) {
      const auto updated = [=](float weight, i64 i) __attribute__((always_inline)) {
        const float g = grad[i] * scale;
        const float m = b1 * moments.first(i) + new1 * g, v = b2 * moments.second(i) + new2 * g * g;
        moments.set(i, m, v);
        return weight * keep - step * m / (std::sqrt(v) * root_scale + eps);
      };
      if (float* __restrict whole = static_cast<float*>(weights); !remainder) {
        for (i64 i = begin; i < end; ++i) whole[i] = updated(whole[i], i);
        return;
      }
      std::uint16_t* __restrict upper = static_cast<std::uint16_t*>(weights);
      for (i64 i = begin; i < end; ++i) {
        const std::uint32_t bits = bits_of(updated(float_of((std::uint32_t(upper[i]) << 16) + remainder[i]), i));
        upper[i] = (bits + 0x8000) >> 16, remainder[i] = bits;
      }
    });
  };
  if (moment2) return run(WholeMoments{static_cast<float*>(moment1), moment2});
  run(CodedMoments{static_cast<std::int16_t*>(moment1), decltype(CodedMoments::ratio)(dither1),
                   decltype(CodedMoments::square)(dither2)});
}
