"""Compares how far students are from their teacher: `python examples/distillation/closeness.py FIRST OTHER...`.

Each file is what `paddle-post score distill` gave for the replies of `paddle-post generate TEACHER STUDENT`.
"""

import json
import sys
from pathlib import Path

import numpy as np

from paddle_post.common.statistics import mean_interval

TITLES = {"kl/forward": "KL(teacher || student)", "kl/reverse": "KL(student || teacher)"}


def by_prompt(path):
    """Each direction is summed over a reply of the model that it names first."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    found = {key: {} for key in TITLES}
    for line in lines:
        key = "kl/forward" if line["model"] == lines[0]["model"] else "kl/reverse"
        found[key][line["prompt_row"]] = line[key][0]
    return found


if __name__ == "__main__":
    students = {path: by_prompt(path) for path in sys.argv[1:]}
    for key, title in TITLES.items():
        rows = sorted(set.intersection(*(set(student[key]) for student in students.values())))
        values = [np.array([student[key][row] for row in rows]) for student in students.values()]
        print(f"{title}, in nats a reply, over {len(rows)} prompts")
        for path, each in zip(students, values, strict=True):
            mean, low, high = mean_interval(each - values[0], np.array(rows))
            difference = "" if each is values[0] else f", {mean:+.2f} from the first (95%: {low:+.2f} to {high:+.2f})"
            print(f"  {path}: {each.mean():.2f}{difference}")
