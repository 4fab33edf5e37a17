"""What a person reads at the end of a run."""

from dataclasses import dataclass

from paddle_post.scoring.batch import Batch


@dataclass
class Throughput:
    real_tokens: int = 0
    computed_tokens: int = 0  # with padding
    seconds: float = 0.0

    def add(self, batch: Batch, seconds: float) -> None:
        self.real_tokens += sum(pack.tokens for pack in batch.packs)
        self.computed_tokens += batch.computed_tokens
        self.seconds += seconds

    def describe(self) -> str:
        return (
            f"effective ratio: {self.real_tokens / self.computed_tokens:.4f}\n"
            f"effective tokens per second: {self.real_tokens / self.seconds:.1f}\n"
            f"tokens per second: {self.computed_tokens / self.seconds:.1f}"
        )


def before_and_after(name: str, before: dict[str, float], after: dict[str, float]) -> str:
    """For a preference run. Before training the policy is the reference, so all rewards tie."""

    def column(metrics: dict[str, float]) -> list[str]:
        tied = metrics["rewards/margins"] == metrics["rewards/accuracies"] == 0
        return [
            "all tied" if tied else f"{metrics['rewards/accuracies']:.1%}",
            f"{metrics['rewards/margins']:.3f}",
            f"{metrics['logps/accuracies']:.1%}",
            f"{metrics['logps/chosen'] - metrics['logps/rejected']:.2f}",
            f"{metrics['loss']:.4f}",
        ]

    title = f"Held out: {after['examples']} examples" + (f" of {name}" if name else "")
    labels = [title, "reward accuracy", "reward margin", "chosen reply is likelier", "log-prob margin", "loss"]
    rows = zip(labels, ["before", *column(before)], ["after", *column(after)], strict=True)
    return "\n".join(f"{label:<{max(map(len, labels))}}{first:>12}{second:>12}" for label, first, second in rows)
