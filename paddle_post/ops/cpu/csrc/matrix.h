// A row-major matrix in any of the forms that weights are held in, read as floats.
#pragma once

#include <type_traits>

#include "simd.h"

// Which of x86's instructions a whole vector can use.
#define AVX512 (LANES == 16 && __AVX512F__)
#define AVX2 (LANES == 8 && __AVX2__)
#if AVX512 || AVX2
#include <immintrin.h>
#endif

enum Form : i64 { kFloat32, kBfloat16, kInt8, kNf4 };

typedef std::uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef std::int8_t Bytes __attribute__((vector_size(LANES)));

// Ties go to even, and NaN stays NaN.
INLINE Vec nearest_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return (Vec)((x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) & 0xFFFF0000);
}

INLINE Vec load(const std::uint16_t* from, i64 count = kLanes) {
  Halves halves{};
#if AVX512
  if (!__builtin_constant_p(count)) halves = (Halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  else
#endif
    std::memcpy(&halves, from, count * 2);
#if AVX512  // left alone, GCC widens each half of a vector by itself
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif AVX2
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

INLINE void store(std::uint16_t* to, Vec v, i64 count = kLanes) {
  const Halves halves = __builtin_convertvector((Bits)nearest_bfloat16(v) >> 16, Halves);
#if AVX512
  if (!__builtin_constant_p(count)) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)halves);
#endif
  std::memcpy(to, &halves, count * 2);
}

// An activation, which is in float32 or bfloat16. It may be absent.
struct Numbers {
  void* at;
  i64 is_bfloat16;

  explicit operator bool() const { return at; }
  INLINE Numbers from(i64 index) const { return {static_cast<char*>(at) + index * (is_bfloat16 ? 2 : 4), is_bfloat16}; }
  INLINE Vec read(i64 index, i64 count) const {
    return is_bfloat16 ? load(static_cast<std::uint16_t*>(at) + index, count) : load(static_cast<float*>(at) + index, count);
  }
  INLINE void write(i64 index, Vec v, i64 count) const {
    is_bfloat16 ? store(static_cast<std::uint16_t*>(at) + index, v, count) : store(static_cast<float*>(at) + index, v, count);
  }
};
// As two parameters of a kernel, which `typed` in pointwise.py gives.
#define NUMBERS(name) void *name##_at, i64 name##_is_bfloat16
#define AS_NUMBERS(name) Numbers{name##_at, name##_is_bfloat16}

// `_MATRIX` in matmul.py has the same fields.
struct Matrix {
  const void* data;
  const float* scales;  // one for each `block` numbers
  const float* levels;  // NF4's sixteen
  Form form;
  i64 rows, columns, block;

  // The scale of the number at `index`, counted through all rows.
  template <Form F>
  INLINE const char* address(i64 index) const {
    return static_cast<const char*>(data) + (F == kFloat32 ? 4 * index : F == kBfloat16 ? 2 * index : F == kInt8 ? index : index >> 1);
  }

  // `count` numbers of a row, and then zeros.
  template <Form F>
  INLINE Vec read(i64 row, i64 column, i64 count = kLanes) const {
    const i64 index = row * columns + column;
    const char* at = address<F>(index);
    if constexpr (F == kFloat32) return load(reinterpret_cast<const float*>(at), count);
    if constexpr (F == kBfloat16) return load(reinterpret_cast<const std::uint16_t*>(at), count);
    if constexpr (F == kInt8) return int8_levels(at, count) * scales[row];
#if AVX512 || AVX2
    if (block == 64 && count == kLanes) return nf4_levels(at) * scales[index >> 6];
#endif
    return nf4_one_by_one(index, count);
  }

 private:
  static INLINE Vec int8_levels(const char* at, i64 count) {
    Bytes codes{};
    std::memcpy(&codes, at, count);
#if AVX512
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)codes));
#elif AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)codes)));
#else
    return __builtin_convertvector(codes, Vec);
#endif
  }

  // A byte's upper half comes first.
  __attribute__((noinline)) Vec nf4_one_by_one(i64 index, i64 count) const {
    Vec v{};
    for (i64 i = 0; i < count; ++i, ++index)
      v[i] = levels[*address<kNf4>(index) >> (index & 1 ? 0 : 4) & 15] * scales[index / block];
    return v;
  }

#if AVX512
  INLINE Vec nf4_levels(const char* at) const {
    std::uint32_t low, high;
    std::memcpy(&low, at, 4), std::memcpy(&high, at + 4, 4);
    const Bits words = (Bits)_mm512_mask_set1_epi32(_mm512_set1_epi32(low), 0xFF00, high);
    const Bits codes = words >> Bits{4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
    return _mm512_permutexvar_ps((__m512i)codes, load(levels));
  }
#elif AVX2
  INLINE Vec nf4_levels(const char* at) const {
    std::uint32_t word;
    std::memcpy(&word, at, 4);
    const Bits codes = word >> Bits{4, 0, 12, 8, 20, 16, 28, 24};
    const Vec low = _mm256_permutevar8x32_ps(load(levels), (__m256i)codes);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)codes), (Vec)(codes << 28));
  }
#endif
};

// body(form), with the form as a constant.
template <class Body>
INLINE void with_form(Form form, Body body) {
  switch (form) {
    case kFloat32: return body(std::integral_constant<Form, kFloat32>());
    case kBfloat16: return body(std::integral_constant<Form, kBfloat16>());
    case kInt8: return body(std::integral_constant<Form, kInt8>());
    case kNf4: return body(std::integral_constant<Form, kNf4>());
  }
}

// body(x), with x cast to its real type.
template <class Body>
INLINE void with_type(const void* x, bool is_bfloat16, Body body) {
  is_bfloat16 ? body(static_cast<const std::uint16_t*>(x)) : body(static_cast<const float*>(x));
}
