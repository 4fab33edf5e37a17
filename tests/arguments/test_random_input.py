"""Whatever the files and flags hold, loading ends in settings or in an `InputError`."""

import json
import random
from pathlib import Path

import pytest

from paddle_post.arguments import load_settings, report_hints, validate
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddlenlp_keys import ALIASES, NO_EFFECT, OFF_VALUES
from paddle_post.common.errors import InputError
from paddle_post.common.files import write_json

NAME_POOLS = [list(KEYS["dpo"])] * 5 + [
    list(ALIASES["dpo"]),
    list(NO_EFFECT),
    list(OFF_VALUES),
    ["", "configs", "<<", "é", "?"],
]
VALUES = [
    *(0, 1, 1, 2, -1, 0.25, 1e300, 10**400, float("nan"), True, False, None, [], [1, [2]], {}, {"a": {"b": 1}}),
    *("", " ", "1e-5", "007", "no", "steps", "null", "-", "--", "~", "~x", "a\nb", "\0", "\ud800", "²", "*a", "&a"),
    *("!!binary x", "!!set {a}", "2026-13-45", "0x_", "=", '"\\UFFFFFFFF"', "{[1]: 2}", "debug_dpo", "x" * 5000),
]
DAMAGE = [b"", b"\xff", b"\0", b"\t", b"\n---\n", b"{", b"]", b'"', b":", b"\n- ", b"%", b"\n  "]


def random_pairs(rng):
    return [(rng.choice(rng.choice(NAME_POOLS)), rng.choice(VALUES)) for _ in range(rng.randrange(3))]


def random_file(rng, write, stem):
    pairs = random_pairs(rng)
    if rng.random() < 0.5:
        name, text = f"{stem}.json", json.dumps(dict(pairs))
    else:
        name, text = f"{stem}.yaml", "".join(f"{key}: {value}\n" for key, value in pairs)
    content = text.encode(errors="backslashreplace")
    if rng.random() < 0.2:
        place = rng.randint(0, len(content))
        content = content[:place] + rng.choice(DAMAGE) + content[place + rng.randrange(3) :]
    return write(name, content)


@pytest.mark.slow
def test_random_input_gives_settings_that_repeat_or_an_input_error(write, load):
    rng = random.Random(0)
    trials, loaded = 800, 0
    for _ in range(trials):
        argv = [random_file(rng, write, number) for number in range(rng.randrange(3))]
        for key, value in random_pairs(rng):
            argv += rng.choice([[f"--{key}", str(value)], [f"--{key}={value}"], [f"--{key}"]])
        try:
            settings = load(*argv)
        except InputError:
            continue
        loaded += 1
        report_hints(settings)
        assert validate(settings) == settings, argv
        write_json(Path("args.json"), settings.as_dict())
        settings.training.hub_token = None  # it is never stored
        assert load_settings(["args.json"]) == settings, argv
    assert 0.1 < loaded / trials < 0.9
