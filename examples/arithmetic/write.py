"""Writes word problems of one step, with their answers: `python examples/arithmetic/write.py data/arithmetic`.

The wordings are model-written. No two rows, in either file, have the same two numbers.
"""

import json
import random
import sys
from itertools import combinations
from pathlib import Path

SUMS = (
    "A shelf holds {} books, and {} more are added. How many books are on it now?",
    "A farm has {} goats and {} sheep. How many animals is that?",
    "A bus went {} miles in the morning and {} miles in the evening. How far did it go?",
)
DIFFERENCES = (
    "A jar had {} coins, and {} were taken out. How many coins are left?",
    "A class has {} pupils, and {} of them go home. How many stay?",
    "A rope is {} feet long, and {} feet are cut off. How long is the rest?",
)
# Two worked examples keep the replies short, so that the gain is not just in finishing before the limit.
SHOTS = (
    {"role": "user", "content": "A pond has 71 ducks, and 8 fly away. How many are still there?"},
    {"role": "assistant", "content": "71 - 8 = 63"},
    {"role": "user", "content": "A box has 64 red pens and 25 blue pens. How many pens are in it?"},
    {"role": "assistant", "content": "64 + 25 = 89"},
)
SIZES = {"dev": 200, "train": 1000}


def problem(larger, smaller, rng):
    adds = rng.random() < 0.5
    question = rng.choice(SUMS if adds else DIFFERENCES).format(larger, smaller)
    prompt = [*SHOTS, {"role": "user", "content": question}]
    return {"prompt": prompt, "answer": str(larger + smaller if adds else larger - smaller)}


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    pairs = list(combinations(range(60, 1, -1), 2))
    rng.shuffle(pairs)
    for name, size in SIZES.items():
        with (folder / f"{name}.jsonl").open("x") as file:
            file.writelines(json.dumps(problem(*pairs.pop(), rng)) + "\n" for _ in range(size))
