// Vectors of the width that the build chose, and a parallel loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

using i64 = std::int64_t;
constexpr i64 kLanes = LANES;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef std::int32_t IntVec __attribute__((vector_size(4 * LANES)));

INLINE i64 round_up(i64 n, i64 multiple) { return (n + multiple - 1) / multiple * multiple; }

INLINE Vec splat(float x) { return x - Vec{}; }

// `count` is below kLanes only in a row's last vector; the other lanes then hold `fill`.
INLINE Vec load(const float* from, i64 count = kLanes, float fill = 0) {
  Vec v = splat(fill);
#if LANES == 16 && __AVX512F__  // a copy of unknown size would be a call
  if (!__builtin_constant_p(count)) return __builtin_ia32_loadups512_mask(from, v, (1u << count) - 1);
#endif
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

INLINE void store(float* to, Vec v, i64 count = kLanes) {
#if LANES == 16 && __AVX512F__
  if (!__builtin_constant_p(count)) return __builtin_ia32_storeups512_mask(to, v, (1u << count) - 1);
#endif
  std::memcpy(to, &v, count * sizeof(float));
}

// body(offset, count) over n floats.
template <class Body>
INLINE void each_vector(i64 n, Body body) {
  i64 i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}
#define VECTOR_BODY(i, count) [&](i64 i, i64 count) __attribute__((always_inline))

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Joins a vector's halves, then its quarters and so on, which takes a few shuffles.
template <i64 Half = kLanes / 2, class Join, std::size_t... I>
INLINE float fold_lanes(Vec v, Join join, std::index_sequence<I...> lanes) {
  v = join(v, Vec{v[I ^ Half]...});
  if constexpr (Half > 1) return fold_lanes<Half / 2>(v, join, lanes);
  return v[0];
}

INLINE float sum_lanes(Vec v) { return fold_lanes(v, [](Vec a, Vec b) { return a + b; }, std::make_index_sequence<kLanes>()); }
INLINE float largest_lane(Vec v) { return fold_lanes(v, [](Vec a, Vec b) { return a > b ? a : b; }, std::make_index_sequence<kLanes>()); }

// e^x = 2^n e^r with |r| <= ln(2)/2, by Taylor's series. NaN stays NaN. Below -70 it gives 0, which keeps the
// products that follow clear of slow denormal numbers.
INLINE Vec exp_lanes(Vec x) {
  const Vec bounded = x > 88.f ? splat(88.f) : x;
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = bounded * 1.44269504f + rounder;
  const Vec n = shifted - rounder;
  const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  const Vec power = (Vec)(((IntVec)shifted + 127) << 23);
  return x < -70.f ? Vec{} : series * power;
}

// cap * tanh(x / cap). Near zero a series keeps the digits that the exponential's formula would lose.
INLINE Vec soft_capped(Vec x, float cap) {
  const Vec t = x * (1 / cap), square = t * t;
  const Vec series = 1.f + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.0625f ? x * series : cap - 2 * cap / (exp_lanes(2.f * t) + 1.f);
}

INLINE void apply_soft_cap(float* x, i64 size, float cap) {
  each_vector(size, VECTOR_BODY(i, n) { store(x + i, soft_capped(load(x + i, n), cap), n); });
}

// From the capped number. It is 0 for a hidden score, which is minus infinity, and 1 for an `inverse_cap` of 0.
INLINE Vec soft_cap_derivative(Vec capped, float inverse_cap) {
  return larger(1.f - (capped * inverse_cap) * (capped * inverse_cap), Vec{});
}

// The entry of the OpenMP pool that runs Paddle's matmuls. A second pool would fight it for the cores.
using PoolEntry = void (*)(void (*)(void*), void*, unsigned, unsigned);
extern PoolEntry pool_entry;
extern int thread_count;

// body(task) for each task. Results must not depend on which thread takes which.
template <class Body>
void parallel_for(i64 tasks, Body body) {
  std::atomic<i64> next{0};
  auto work = [&] {
    for (i64 task; (task = next.fetch_add(1)) < tasks;) body(task);
  };
  if (tasks <= 1 || thread_count <= 1) return work();
  if (pool_entry) return pool_entry([](void* w) { (*static_cast<decltype(work)*>(w))(); }, &work, thread_count, 0);
  std::vector<std::thread> others;
  for (i64 i = 1; i < std::min<i64>(thread_count, tasks); ++i) others.emplace_back(work);
  work();
  for (auto& thread : others) thread.join();
}

// body(begin, end) over [0, n) in blocks.
template <class Body>
void parallel_blocks(i64 n, i64 block, Body body) {
  parallel_for((n + block - 1) / block, [&](i64 task) { body(task * block, std::min(n, (task + 1) * block)); });
}
