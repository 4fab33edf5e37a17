"""The divergence between a student's and a teacher's logits, for a block of tokens that cuBLAS has multiplied out.

`ops/divergence.py` has the formulas. Each of the three passes needs a sum over the whole vocabulary from the one before
it, and tensor ranks add their parts up in between. Each pair of arrays holds the student's and then the teacher's.
"""

import math
from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.head_blocks import DIVERGENCE_SUMS, NO_LOGIT

Pair = tuple[Array, Array]

_TILE, _WARPS = 4096, 16  # a thread loads 16 bytes of each model's logits at a time
_NO_LOGIT, _SUMS = tl.constexpr(NO_LOGIT), tl.constexpr(len(DIVERGENCE_SUMS))
_LOWEST = tl.constexpr(-1e30)  # stands for minus infinity, which would turn differences into NaN


def log_totals(device: Device, logits: Array) -> Array:
    """The log of each row's sum of exp(logit), in float32."""
    totals = device.empty(logits.shape[:1], "float32")
    _launch(device, _divergence_log_totals, logits, totals)
    return totals


def sums(device: Device, logits: Pair, totals: Pair, beta: float) -> Array:
    """Each row's `DIVERGENCE_SUMS`, in float32."""
    results = device.empty([logits[0].shape[0], len(DIVERGENCE_SUMS)], "float32")
    _launch(device, _divergence_sums, *logits, *totals, results, **_mixture(beta))
    return results


def differentiate(
    device: Device, logits: Pair, totals: Pair, row_sums: Array, dlosses: Array, beta: float, cap: float | None
) -> None:
    """Overwrites the student's logits with the gradient that they had before their cap."""
    arrays = (*logits, *totals, row_sums, dlosses)
    _launch(device, _divergence_gradient, *arrays, inverse_cap=1 / cap if cap else 0.0, **_mixture(beta))


def _mixture(beta: float) -> dict[str, Any]:
    is_mixed = 0 < beta < 1
    shifts = (math.log1p(-beta), math.log(beta)) if is_mixed else (0.0, 0.0)
    numbers = {"beta": float(beta), "student_shift": shifts[0], "teacher_shift": shifts[1]}
    return numbers | {"IS_FORWARD": beta == 0, "IS_MIXED": is_mixed}


def _launch(device: Device, kernel: Any, logits: Array, *arrays: Array, **others: Any) -> None:
    count, width = logits.shape
    columns = min(max(triton.next_power_of_2(width), 32), _TILE)
    sizes = {"WIDTH": width, "ROWS": _TILE // columns, "COLUMNS": columns, "num_warps": _WARPS}
    device.launch(kernel, [triton.cdiv(count, sizes["ROWS"])], logits, *arrays, count, **others, **sizes)


@triton.jit(do_not_specialize=["count"])
def _divergence_log_totals(
    logits: tl.tensor,
    log_totals: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each column of the tile keeps its own largest logit, so that the loop needs no exchange between threads."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tops, totals = tl.full([ROWS, COLUMNS], _LOWEST, tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=3):
        places, is_inside = _tile(rows, count, first, WIDTH, COLUMNS)
        z = tl.where(is_inside, tl.load(logits + places, is_inside, 0).to(tl.float32), _LOWEST)
        smaller = tl.exp(-tl.abs(z - tops))
        totals = tl.where(z > tops, totals * smaller + 1, totals + smaller)
        tops = tl.maximum(tops, z)
    top = tl.max(tops, 1)
    tl.store(log_totals + rows, top + tl.log(tl.sum(totals * tl.exp(tops - top[:, None]), 1)), rows < count)


@triton.jit(do_not_specialize=["count"])
def _divergence_sums(
    student: tl.tensor,
    teacher: tl.tensor,
    student_totals: tl.tensor,
    teacher_totals: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    beta: tl.tensor,
    student_shift: tl.tensor,
    teacher_shift: tl.tensor,
    IS_FORWARD: tl.constexpr,
    IS_MIXED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < count
    student_total, teacher_total = tl.load(student_totals + rows, is_row, 0), tl.load(teacher_totals + rows, is_row, 0)
    forwards = tl.zeros([ROWS, COLUMNS], tl.float32)
    reverses, entropies, from_teacher, from_student = forwards, forwards, forwards, forwards
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=3):
        places, is_inside = _tile(rows, count, first, WIDTH, COLUMNS)
        log_s = tl.load(student + places, is_inside, _NO_LOGIT).to(tl.float32) - student_total[:, None]
        log_t = tl.load(teacher + places, is_inside, _NO_LOGIT).to(tl.float32) - teacher_total[:, None]
        s, t = tl.exp(log_s), tl.exp(log_t)
        forwards += t * (log_t - log_s)
        reverses += s * (log_s - log_t)
        entropies -= s * log_s
        if IS_MIXED:
            log_m = _log_add_exp(log_s + student_shift, log_t + teacher_shift)
            from_teacher += t * (log_t - log_m)
            from_student += s * (log_s - log_m)
    forward, reverse = tl.sum(forwards, 1), tl.sum(reverses, 1)
    if IS_MIXED:
        centre = tl.sum(from_student, 1)
        loss = beta * tl.sum(from_teacher, 1) + (1 - beta) * centre
    elif IS_FORWARD:
        loss, centre = forward, tl.zeros_like(forward)
    else:
        loss, centre = reverse, reverse
    at = sums + _SUMS * rows
    tl.store(at, loss, is_row)
    tl.store(at + 1, forward, is_row)
    tl.store(at + 2, reverse, is_row)
    tl.store(at + 3, tl.sum(entropies, 1), is_row)
    tl.store(at + 4, centre, is_row)


@triton.jit(do_not_specialize=["count"])
def _divergence_gradient(
    student: tl.tensor,
    teacher: tl.tensor,
    student_totals: tl.tensor,
    teacher_totals: tl.tensor,
    sums: tl.tensor,
    dlosses: tl.tensor,
    count: tl.tensor,
    inverse_cap: tl.tensor,
    beta: tl.tensor,
    student_shift: tl.tensor,
    teacher_shift: tl.tensor,
    IS_FORWARD: tl.constexpr,
    IS_MIXED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < count
    student_total, teacher_total = tl.load(student_totals + rows, is_row, 0), tl.load(teacher_totals + rows, is_row, 0)
    centre, factor = tl.load(sums + _SUMS * rows + 4, is_row, 0), tl.load(dlosses + rows, is_row, 0)
    if IS_MIXED:
        factor *= 1 - beta
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=3):
        places, is_inside = _tile(rows, count, first, WIDTH, COLUMNS)
        z = tl.load(student + places, is_inside, 0).to(tl.float32)
        log_s = z - student_total[:, None]
        log_t = tl.load(teacher + places, is_inside, 0).to(tl.float32) - teacher_total[:, None]
        if IS_FORWARD:
            gradient = tl.exp(log_s) - tl.exp(log_t)
        else:
            log_m = _log_add_exp(log_s + student_shift, log_t + teacher_shift) if IS_MIXED else log_t
            gradient = tl.exp(log_s) * (log_s - log_m - centre[:, None])
        bent = z * inverse_cap
        gradient *= (1 - bent * bent) * factor[:, None]
        tl.store(student + places, gradient.to(student.dtype.element_ty), is_inside)


@triton.jit
def _tile(
    rows: tl.tensor, count: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of a tile of logits, and which of them exist."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return rows.to(tl.int64)[:, None] * WIDTH + columns, (rows < count)[:, None] & (columns < WIDTH)


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))
