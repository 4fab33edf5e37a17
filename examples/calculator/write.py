"""Writes the rows of the calculator recipe: `python examples/calculator/write.py data/calculator`.

The wordings are model-written. No two rows, in any of the files, have the same two numbers.
"""

import json
import random
import sys
from pathlib import Path

from calculator import calculate

WARMUP = {
    "+": ("A shelf has {} books and gets {} more. How many now?", "A farm has {} goats and {} sheep. How many in all?"),
    "-": ("A jar has {} coins and {} are taken out. How many stay?", "Of {} pupils, {} go home. How many are left?"),
    "*": ("There are {} boxes of {} pens each. How many pens?", "We buy {} hats at {} dollars each. What is the cost?"),
    "/": (
        "We share {} nuts among {} girls. How many for each?",
        "We split {} eggs into {} equal trays. How many a tray?",
    ),
}
# GRPO's problems are worded otherwise, so the warm-up leaves it something to learn.
PROBLEMS = {
    "+": ("A bus goes {} miles and then {} miles. How far?", "Ann is {} cm tall and Bo {} cm taller. How tall is Bo?"),
    "-": (
        "Tim owes {} dollars and pays {}. What does he owe?",
        "A rope is {} m long. We cut off {} m. How long is it?",
    ),
    "*": ("A hall has {} rows of {} seats. How many seats?", "A field is {} m by {} m. What is its area?"),
    "/": ("A car does {} km in {} hours. What is its speed?", "A bill of {} is paid by {} people. What does one pay?"),
}
SCHEMA = {
    "name": "calculate",
    "description": "Do one step of arithmetic.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string", "description": "Such as 2*3."}},
        "required": ["expression"],
    },
}
SIZES = {"warmup": 32, "dev": 80, "train": 600}


def operands(sign, rng, used):
    while True:
        second = rng.randint(12, 99)
        first = second * rng.randint(9, 999 // second) if sign == "/" else rng.randint(101, 999)
        if first > 100 and (first, second) not in used:
            used.add((first, second))
            return first, second


def row(name, sign, numbers, rng):
    expression = sign.join(map(str, numbers))
    answer = calculate(expression)
    wordings = (WARMUP if name == "warmup" else PROBLEMS)[sign]
    question = {"role": "user", "content": rng.choice(wordings).format(*numbers)}
    if name != "warmup":
        return {"prompt": [question], "answer": answer}
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        question,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": answer},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages, "tools": [SCHEMA]}


if __name__ == "__main__":
    folder, rng, used = Path(sys.argv[1]), random.Random(0), set()
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        with (folder / f"{name}.jsonl").open("x") as file:
            for sign in list(PROBLEMS) * (size // len(PROBLEMS)):
                file.write(json.dumps(row(name, sign, operands(sign, rng, used), rng)) + "\n")
