"""Tools, environments and rewards, as people write them for TRL."""

import asyncio
import os
import random


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their sum.
    """
    if path := os.environ.get("CALLS_FILE"):
        with open(path, "a") as file:
            file.write("add\n")
    return a + b


async def divide(a: float, b: float) -> float:
    """Divide.

    Args:
        a: The dividend.
        b: The divisor.
    """
    await asyncio.sleep(random.random() / 100)
    return a / b


def uses_tools(completions, **kwargs):
    return [
        sum(message.get("tool_calls", [{"function": {"name": ""}}])[0]["function"]["name"] == "add" for message in one)
        - sum("error" in message["content"] for message in one if message["role"] == "tool") / 2
        + len(one[-1]["content"]) / 7
        for one in completions
    ]


class Tally:
    def reset(self, goal, **kwargs):
        self.total, self.goal = 0, goal
        return f" Reach {goal}."

    def add(self, a: int, b: int) -> str:
        """Add both numbers to the tally.

        Args:
            a: The first.
            b: The second.
        """
        self.total += add(a, b)
        return f"<{self.total}>"

    def get_reward(self):
        return -abs(self.total - self.goal) / 4


class RandomTally(Tally):
    def reset(self, **kwargs):
        return super().reset(random.randrange(4) * 3)


class Silent:
    def reset(self, **kwargs):
        return None


def tallied(environments, prompts, **kwargs):
    assert all(str(one.goal) in prompt[-1]["content"] for one, prompt in zip(environments, prompts, strict=True))
    return [one.total % 2 for one in environments]
