#pragma once

#include "amx.h"

// c = or += a b + thin_a thin_b. Either side may be transposed, and the second product may be absent.
// Every arithmetic but `kSingle` needs a CPU that multiplies in bfloat16, and so does a `c` in that type.
EXPORT void matmul(const Matrix* a, i64 a_transposed, const Matrix* b, i64 b_transposed, void* c, i64 adds,
                   Arithmetic arithmetic, i64 c_is_bfloat16, i64 rounds, const Matrix* thin_a, const Matrix* thin_b);
