#pragma once

#include "operands.h"

// As `Arithmetic` in matmul.py.
enum Arithmetic : i64 { kSingle, kPairs, kAmx, kRoundedSingle };

// Older assemblers do not know these instructions.
#if AVX512 && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define AMX 1
void multiply_in_amx(Operand a, Operand b, i64 depth, Result c);
void multiply_in_amx_on_one_thread(Operand a, Operand b, i64 depth, Result c);
#else
#define AMX 0
#endif
