// The divergence between a student's and a teacher's rows of logits. ops/divergence.py has the formulas.
#include "matrix.h"

namespace {

constexpr float kNoLogit = -30000.f;  // NO_LOGIT in kernels/head_blocks.py
enum Sum { kLoss, kForward, kReverse, kEntropy, kCentre, kSums };  // DIVERGENCE_SUMS there

// log(e^a + e^b). With x = e^-|a - b| and z = x / (2 + x), which is at most 1/3, log(1 + x) is 2 atanh(z).
INLINE Vec log_add_exp(Vec a, Vec b) {
  const Vec top = larger(a, b), x = exp_lanes(-larger(a - b, b - a)), z = x / (2.f + x), square = z * z;
  Vec series = splat(1.f / 15);
  UNROLLED for (int power = 13; power > 0; power -= 2) series = series * square + 1.f / power;
  return top + 2.f * z * series;
}

// The log-probs of M = beta T + (1 - beta) S, for a beta above 0.
struct Mixture {
  explicit Mixture(double beta)
      : is_teacher(beta == 1), student_shift(std::log1p(-beta)), teacher_shift(std::log(beta)) {}
  INLINE Vec operator()(Vec student, Vec teacher) const {
    return is_teacher ? teacher : log_add_exp(student + student_shift, teacher + teacher_shift);
  }
  bool is_teacher;
  float student_shift, teacher_shift;
};

// A float that adds a whole vocabulary's small terms to a large one would lose them, so a run at a time goes to double.
constexpr i64 kRun = 1024;

}  // namespace

EXPORT void divergence_log_totals(const float* logits, float* log_totals, i64 rows, i64 width) {
  parallel_for(rows, [&](i64 row) {
    const float* in = logits + row * width;
    Vec tops = splat(-INFINITY);
    each_vector(width, VECTOR_BODY(i, n) { tops = larger(tops, load(in + i, n, -INFINITY)); });
    const float top = largest_lane(tops);
    double total = 0;
    for (i64 at = 0; at < width; at += kRun) {
      Vec terms{};
      each_vector(std::min(kRun, width - at), VECTOR_BODY(i, n) { terms += exp_lanes(load(in + at + i, n, -INFINITY) - top); });
      total += sum_lanes(terms);
    }
    log_totals[row] = top + std::log(total);
  });
}

EXPORT void divergence_sums(const float* student, const float* teacher, const float* student_totals,
                            const float* teacher_totals, float* sums, i64 rows, i64 width, double beta) {
  const Mixture mixture(beta);
  const bool is_mixed = 0 < beta && beta < 1;
  parallel_for(rows, [&](i64 row) {
    double total[kSums] = {};
    for (i64 at = row * width, end = at + width; at < end; at += kRun) {
      Vec terms[kSums] = {};
      each_vector(std::min(kRun, end - at), VECTOR_BODY(i, n) {
        const Vec log_s = load(student + at + i, n, kNoLogit) - student_totals[row], s = exp_lanes(log_s);
        const Vec log_t = load(teacher + at + i, n, kNoLogit) - teacher_totals[row], t = exp_lanes(log_t);
        terms[kForward] += t * (log_t - log_s);
        terms[kReverse] += s * (log_s - log_t);
        terms[kEntropy] -= s * log_s;
        if (is_mixed) {
          const Vec log_m = mixture(log_s, log_t);
          terms[kLoss] += t * (log_t - log_m);
          terms[kCentre] += s * (log_s - log_m);
        }
      });
      for (int sum = 0; sum < kSums; ++sum) total[sum] += sum_lanes(terms[sum]);
    }
    if (beta == 1) total[kCentre] = total[kReverse];
    total[kLoss] = is_mixed ? beta * total[kLoss] + (1 - beta) * total[kCentre] : total[beta ? kReverse : kForward];
    std::copy(total, total + kSums, sums + row * kSums);
  });
}

// The gradient that the student's logits from `begin` to `end` had before their cap. `inverse_cap` is 0 without a cap.
EXPORT void divergence_gradient(const float* student, const float* teacher, const float* student_totals,
                                const float* teacher_totals, const float* sums, const float* dlosses, NUMBERS(dlogits),
                                i64 rows, i64 width, i64 begin, i64 end, double beta, double inverse_cap) {
  const Mixture mixture(beta);
  parallel_for(rows, [&](i64 row) {
    const float centre = sums[row * kSums + kCentre], factor = dlosses[row] * (beta < 1 ? 1 - beta : 1);
    const i64 at = row * width + begin;
    const Numbers to = AS_NUMBERS(dlogits).from(row * (end - begin));
    each_vector(end - begin, VECTOR_BODY(i, n) {
      const Vec logits = load(student + at + i, n), bent = logits * static_cast<float>(inverse_cap);
      const Vec log_s = logits - student_totals[row], s = exp_lanes(log_s);
      const Vec log_t = load(teacher + at + i, n) - teacher_totals[row];
      const Vec gradient = beta == 0 ? s - exp_lanes(log_t) : s * (log_s - mixture(log_s, log_t) - centre);
      to.write(i, gradient * (1.f - bent * bent) * factor, n);
    });
  });
}
