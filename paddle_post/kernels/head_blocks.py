"""How many logits the head holds at once. `plan` reads these too, so this imports neither Paddle nor Triton."""

# On a GPU. A smaller block would spend more time on reading and writing the weight's gradient than on its matmul.
BLOCK_BYTES = 1 << 29
ROW_MULTIPLE = 256
CPU_BLOCK_LOGITS = 1 << 21
CPU_KEPT_LOGITS = 1 << 24  # in float32

# What the divergence adds up over a row. The last is KL(student || mixture), which its gradient needs.
DIVERGENCE_SUMS = ("loss", "forward_kl", "reverse_kl", "entropy", "centre")
NO_LOGIT = -30_000.0  # of a token that has no probability. It is finite in float16, so differences are never NaN


def divergence_rows(vocabulary: int, gpu_itemsize: int | None) -> int:
    """The tokens whose logits the student and the teacher each hold at once. `gpu_itemsize` is None on a CPU."""
    logits = BLOCK_BYTES // gpu_itemsize if gpu_itemsize else CPU_KEPT_LOGITS // 2
    return max(logits // vocabulary // ROW_MULTIPLE, 1) * ROW_MULTIPLE
