// Runs a recorded list of calls to the other kernels, without Python between them.
#include "simd.h"

// `_WORDS` and `_DOUBLES` in replay.py are these sizes.
struct Call {
  void* kernel;
  i64 words[24];  // pointers and integers
  double doubles[8];
};

// On x86-64 and Arm the two kinds of argument are passed apart, and a function ignores those beyond its own. So one
// signature serves every kernel.
template <std::size_t... W, std::size_t... D>
static void run(const Call& call, std::index_sequence<W...>, std::index_sequence<D...>) {
  reinterpret_cast<void (*)(decltype(i64(W))..., decltype(double(D))...)>(call.kernel)(call.words[W]..., call.doubles[D]...);
}

EXPORT void replay(const Call* calls, i64 count) {
  for (i64 i = 0; i < count; ++i) run(calls[i], std::make_index_sequence<24>(), std::make_index_sequence<8>());
}
