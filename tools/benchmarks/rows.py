"""The first rows of public data sets, in layouts that both trainers read as they are."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def _turn(role: str, text: str) -> Row:
    return {"role": role, "content": text}


def _messages(transcript: str) -> list[Row]:
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", transcript)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [_turn(roles[role], text) for role, text in zip(parts[::2], parts[1::2], strict=True)]


def hh_pairs(path: Path) -> Iterator[Row]:
    """The rows whose sides differ only in a last turn that is not empty."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        for row in map(json.loads, file):
            chosen, rejected = _messages(row["chosen"]), _messages(row["rejected"])
            if chosen[:-1] == rejected[:-1] and chosen[-1]["content"].strip() and rejected[-1]["content"].strip():
                yield {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


def hh_chats(path: Path) -> Iterator[Row]:
    return ({"prompt": row["prompt"], "completion": row["chosen"]} for row in hh_pairs(path))


def sharegpt_pairs(path: Path) -> Iterator[Row]:
    roles = {"system": "system", "human": "user", "gpt": "assistant"}
    for row in json.loads(path.read_bytes()):
        sides = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        yield {name: [_turn(roles[turn["from"]], turn["value"]) for turn in turns] for name, turns in sides.items()}


def oasst_lists(path: Path) -> Iterator[Row]:
    """Each prompt with two or more ranked replies, tree by tree."""

    def lists_from(message: Row, earlier: list[Row]) -> Iterator[Row]:
        thread = [*earlier, _turn("user" if message["role"] == "prompter" else "assistant", message["text"])]
        replies = [reply for reply in message.get("replies") or [] if not reply.get("deleted")]
        ranked = sorted((reply for reply in replies if reply.get("rank") is not None), key=lambda reply: reply["rank"])
        if message["role"] == "prompter" and len(ranked) > 1:
            yield {"prompt": thread, "responses": [r["text"] for r in ranked], "ranks": [r["rank"] for r in ranked]}
        for reply in replies:
            yield from lists_from(reply, thread)

    for line in path.read_bytes().splitlines():
        yield from lists_from(json.loads(line)["prompt"], [])


def gsm8k_prompts(path: Path, shots: int = 0) -> Iterator[Row]:
    """Each question comes after the same `shots` worked examples, which are the file's last rows."""
    problems = [json.loads(line) for line in path.read_bytes().splitlines()]
    first_shot, examples = len(problems) - shots, []
    for problem in problems[first_shot:]:
        examples += [_turn("user", problem["question"]), _turn("assistant", problem["answer"])]
    for problem in problems[:first_shot]:
        answer = problem["answer"].rpartition("#### ")[2].replace(",", "")
        yield {"prompt": [*examples, _turn("user", problem["question"])], "answer": answer}


def as_pairs(lists: Iterable[Row]) -> list[Row]:
    """Every comparison in ranked lists, for a trainer that reads only pairs."""
    return [
        {"prompt": row["prompt"], "chosen": [_turn("assistant", better)], "rejected": [_turn("assistant", worse)]}
        for row in lists
        for (rank, better), (later_rank, worse) in combinations(zip(row["ranks"], row["responses"], strict=True), 2)
        if rank < later_rank
    ]


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
