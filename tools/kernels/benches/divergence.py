"""Distillation's head beside a compiled divergence of whole logits, for a Llama 1B that learns from a Llama 8B."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from paddle_post.kernels import divergence
from paddle_post.kernels.head_blocks import divergence_rows
from tools.kernels.bench import Bench, Ratio

Side = tuple[torch.Tensor, torch.Tensor]  # a model's final states, and its head


def _mean_divergence(student: Side, teacher: Side, beta: float) -> torch.Tensor:
    s, t = ((hidden @ weight.T).float().log_softmax(1) for hidden, weight in (student, teacher))
    if beta == 1:
        return (s.exp() * (s - t)).sum(1).mean()
    m = torch.logaddexp(s + torch.tensor(1 - beta).log(), t + torch.tensor(beta).log())
    return (beta * t.exp() * (t - m) + (1 - beta) * s.exp() * (s - m)).sum(1).mean()


class _Passes:
    """Both sides add the weight's gradient to a float32 total, as a step of several packs needs."""

    def __init__(self, bench: Bench, tokens: int, vocabulary: int, widths: tuple[int, int]) -> None:
        self.device, place = bench.device, bench.device.place
        torch.manual_seed(0)
        draw = partial(torch.randn, dtype=torch.bfloat16, device=place)
        self.student, self.teacher = ((draw(tokens, width), draw(vocabulary, width) * width**-0.5) for width in widths)
        self.total = torch.zeros(vocabulary, widths[0], device=place)
        self.dlosses = torch.full([tokens], 1 / tokens, device=place)
        self.loss: Callable[..., torch.Tensor] = _mean_divergence
        if not bench.is_toy:  # on a CPU it would need a C++ compiler
            self.loss = torch.compile(_mean_divergence, dynamic=False)

    def ours(self, beta: float) -> torch.Tensor:
        size = divergence_rows(len(self.total), 2)
        starts = range(0, len(self.dlosses), size)
        return torch.cat([self._block(slice(start, start + size), beta) for start in starts])

    def _block(self, rows: slice, beta: float) -> torch.Tensor:
        device, (hidden, weight) = self.device, self.student
        logits = device.matmul(hidden[rows], weight, True), device.matmul(self.teacher[0][rows], self.teacher[1], True)
        totals = divergence.log_totals(device, logits[0]), divergence.log_totals(device, logits[1])
        sums = divergence.sums(device, logits, totals, beta)
        divergence.differentiate(device, logits, totals, sums, self.dlosses[rows], beta, None)
        device.add_product(self.total, logits[0], hidden[rows])
        dhidden: torch.Tensor = device.matmul(logits[0], weight)
        return dhidden

    def theirs(self, beta: float) -> torch.Tensor:
        hidden, weight = (x.detach().requires_grad_() for x in self.student)
        self.loss((hidden, weight), self.teacher, beta).backward()  # type: ignore[no-untyped-call, unused-ignore]
        assert hidden.grad is not None and weight.grad is not None
        self.total.add_(weight.grad)
        return hidden.grad


def measure(bench: Bench) -> Iterator[Ratio]:
    tokens, vocabulary, widths = (8, 256, (16, 32)) if bench.is_toy else (32_768, 128_256, (2048, 4096))
    both = _Passes(bench, tokens, vocabulary, widths)
    for name, beta in (("reverse KL", 1.0), ("mixed", 0.5)):
        ours, theirs = partial(both.ours, beta), partial(both.theirs, beta)
        expected = theirs().float()
        if (error := float((ours() - expected).norm() / expected.norm())) > 0.02:
            raise ValueError(f"The divergence's gradient is {error:.1%} from that of the plain formula")
        del expected
        our_time, their_time = bench.seconds(ours), bench.seconds(theirs)
        detail = f"{our_time * 1e3:.1f} ms against {their_time * 1e3:.1f} ms, for {tokens:,} tokens"
        yield Ratio(f"divergence, {name}: speed over the compiled formula", their_time / our_time, 1.0, detail)
        our_bytes, their_bytes = bench.peak_bytes(ours), bench.peak_bytes(theirs)
        detail = f"{our_bytes / 2**20:,.0f} MiB against {their_bytes / 2**20:,.0f} MiB"
        yield Ratio(f"divergence, {name}: the formula's memory over ours", their_bytes / our_bytes, 10.0, detail)
