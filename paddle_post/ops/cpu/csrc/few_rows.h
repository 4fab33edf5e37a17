#pragma once

#include "operands.h"

// Whether packing a weight for so many rows would cost more than it saves.
bool are_few(i64 rows, bool has_slow_pairs);

// The rows of `b` are its lines, and are read in place.
void multiply_few_rows(Operand a, Operand b, i64 depth, Result c);
void multiply_few_rows_in_bfloat16(Operand a, Operand b, i64 depth, Result c);
