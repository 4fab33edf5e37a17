"""The calculator of the recipe, and the checks that its gain is real."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(expression: str):
    """Do one step of arithmetic.

    Args:
        expression: Such as 2*3.
    """
    if not (found := re.fullmatch(r"(\d{1,9}) *([-+*/]) *(\d{1,9})", expression.strip())):
        raise ValueError("Give two numbers and one of + - * /.")
    return f"{OPERATIONS[found[2]](int(found[1]), int(found[3])):.10g}"


def right_call(completions, answer, **kwargs):
    """1 if the episode's one call gave the answer, whatever the model made of that."""
    results = ([message["content"] for message in messages if message["role"] == "tool"] for messages in completions)
    return [float(found == [right]) for found, right in zip(results, answer, strict=True)]
