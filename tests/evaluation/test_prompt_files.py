"""`generate --prompts` reads rows with the keys that training reads them with."""

import json

import pytest

from tests.data.helpers import chat
from tests.evaluation.commands import command
from tests.tiny import read_lines, write_rows

TALK = [{"who": "Ann", "said": "é?"}, {"who": "Bot9", "said": "No."}]
SIDES = "ask,ours,theirs,best\né?,a,b,tie\n"


@pytest.fixture
def asked(tiny, tmp_path, capsys):
    def asked(name, content, *flags):
        (tmp_path / name).write_bytes(content.encode("cp1252"))
        files = ["--prompts", tmp_path / name, "--output", tmp_path / "out.jsonl"]
        command(capsys, "generate", tiny.model(), *files, "--max_new_tokens", 2, "--temperature", 0, *flags)
        return read_lines(tmp_path / "out.jsonl")

    return asked


def test_rows_are_mapped_as_in_training(asked):
    expected = asked("plain.jsonl", json.dumps({"messages": chat("é?")}))
    roles = json.dumps({"Ann": "user", "Bot9": "assistant"})
    mapping = ["--field_messages", "talk", "--field_role", "who", "--field_content", "said", "--role_names", roles]
    assert asked("talk.jsonl", json.dumps({"talk": TALK, "weight": 0.5}), *mapping) == expected
    mapping = ["--field_human", "ask", "--field_replies", "ours,theirs", "--field_winner", "best"]
    assert asked("sides.csv", SIDES, *mapping, "--dataset_encoding", "cp1252") == expected
    assert asked("lines.txt", "é?", "--dataset_encoding", "cp1252") == expected


def test_a_key_with_nothing_to_map_is_refused(tiny, tmp_path, capsys):
    rows, lines = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}]), write_rows(tmp_path / "lines.txt", ["a"])
    for flags, message in [
        (["--prompts", rows], "the field that field_system (rules) names"),
        (["--prompts", lines], "--field_system is for rows"),
        (["--prompt", "a"], "is for the rows of --prompts"),
    ]:
        assert message in command(capsys, "generate", tiny.model(), *flags, "--field_system", "rules", status=2)[1]
