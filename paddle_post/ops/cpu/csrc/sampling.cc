// From rows of logits to tokens, without sorting a vocabulary.
#include <functional>
#include <numeric>

#include "simd.h"

namespace {

constexpr i64 kRun = 512;  // short enough to add in single precision

// The smallest weight that top-k and then top-p keep.
float lowest_kept(const std::vector<float>& weights, i64 top_k, double top_p) {
  const i64 size = weights.size();
  std::vector<float> best;
  double total = 0;
  if (0 < top_k && top_k < size) {
    best.assign(weights.begin(), weights.begin() + top_k);
    std::make_heap(best.begin(), best.end(), std::greater<>());
    for (i64 i = top_k; i < size; ++i)
      if (weights[i] > best[0]) {
        std::pop_heap(best.begin(), best.end(), std::greater<>());
        best.back() = weights[i];
        std::push_heap(best.begin(), best.end(), std::greater<>());
      }
    total = std::accumulate(best.begin(), best.end(), 0.0);
  } else if (top_p < 1) {
    total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const float negligible = (1 - top_p) * total / size;  // all such weights together are less than what is cut off
    std::copy_if(weights.begin(), weights.end(), std::back_inserter(best), [=](float w) { return w >= negligible; });
  } else {
    return 0;
  }
  std::sort(best.begin(), best.end(), std::greater<>());
  double sum = 0;
  for (float weight : best)
    if (top_p < 1 && (sum += weight) >= top_p * total) return weight;
  return best.back();
}

i64 draw(const float* logits, i64 size, const double* settings, double& entropy) {
  const double temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
  Vec tops = splat(-INFINITY);
  IntVec has_nan{};
  each_vector(size, VECTOR_BODY(i, n) {
    const Vec x = load(logits + i, n, -INFINITY);
    tops = larger(tops, x), has_nan |= x != x;
  });
  float top = -INFINITY;
  for (i64 i = 0; i < kLanes; ++i) top = has_nan[i] ? INFINITY : std::max(top, tops[i]);
  if (!std::isfinite(top)) return -1;
  if (temperature == 0) return std::find(logits, logits + size, top) - logits;

  static thread_local std::vector<float> weights;
  weights.resize(size);
  const float factor = std::min(1 / temperature, 1e30);
  double total = 0, weighted_logs = 0;
  for (i64 first = 0; first < size; first += kRun) {
    Vec sums{}, logs{};
    each_vector(std::min(kRun, size - first), VECTOR_BODY(i, n) {
      const Vec x = larger((load(logits + first + i, n, -INFINITY) - top) * factor, splat(-100));
      const Vec weight = exp_lanes(x);
      store(&weights[first + i], weight, n);
      sums += weight, logs += weight * x;
    });
    total += sum_lanes(sums), weighted_logs += sum_lanes(logs);
  }
  entropy = std::log(total) - weighted_logs / total;
  const float floor = std::max({float(min_p), lowest_kept(weights, top_k, top_p), 1e-37f});
  std::vector<double> ends;  // of each run, along the sum of all kept weights
  for (i64 first = 0; first < size; first += kRun) {
    Vec sums{};
    each_vector(std::min(kRun, size - first), VECTOR_BODY(i, n) {
      const Vec weight = load(&weights[first + i], n);
      sums += weight >= floor ? weight : Vec{};
    });
    ends.push_back((first ? ends.back() : 0) + sum_lanes(sums));
  }
  const double goal = std::min(settings[4] * ends.back(), std::nextafter(ends.back(), 0.0));
  const i64 run = std::upper_bound(ends.begin(), ends.end(), goal) - ends.begin();
  double sum = run ? ends[run - 1] : 0;
  i64 token = -1;
  for (i64 i = run * kRun; i < std::min(size, (run + 1) * kRun) && sum <= goal; ++i)
    if (weights[i] >= floor) token = i, sum += weights[i];
  return token;
}

}  // namespace

// `settings` has five numbers a row, as reference.sample_tokens lists them.
EXPORT void sample_tokens(const float* logits, const double* settings, double* drawn, i64 rows, i64 size) {
  parallel_for(rows, [=](i64 row) {
    drawn[2 * row + 1] = 0;
    drawn[2 * row] = draw(logits + row * size, size, settings + 5 * row, drawn[2 * row + 1]);
  });
}
