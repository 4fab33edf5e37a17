"""Settings past the limits of size, nesting and expansion."""

import json
import sys

import pytest

from paddle_post.common.errors import InputError
from tests.shared_data import ROOT
from tests.tiny import run


def doubling(first, of_last, count):
    """Each anchor is made of the one before."""
    return f"k0: &k0 {first}\n" + "".join(
        f"k{n + 1}: &k{n + 1} {of_last.replace('*', f'*k{n}')}\n" for n in range(count)
    )


LISTS = doubling("[x,x,x,x,x,x,x,x,x]", "[*,*,*,*,*,*,*,*,*]", 9)


def test_nine_levels_of_aliases_are_refused_in_little_memory(tmp_path):
    (tmp_path / "a.yaml").write_text(LISTS)
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_DATA, (1 << 29,) * 2)"
    result = run(
        sys.executable, "-c", f"{limited}; runpy.run_module('paddle_post')", "dpo", tmp_path / "a.yaml", cwd=ROOT
    )
    assert result.returncode == 2, result.stderr[-300:]
    assert "a.yaml is over the limit of 100,000 values once its aliases are written out" in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.yaml", doubling("{seed: 1}", "{<<: [*,*,*,*,*,*,*,*,*]}", 5), "100,000 values once"),
        ("a.yaml", doubling("x" * 100_000, "[*,*,*,*,*,*,*,*,*]", 2), "4 MiB once"),
        ("a.yaml", doubling("x", "[*]", 40), "32 levels once"),
        ("a.yaml", "seed: " + "[" * 40 + "]" * 40, "32 levels"),
        ("a.json", '{"chat_template_kwargs": {"a": ' + "[" * 40 + "]" * 40 + "}}", "32 levels"),
        ("a.json", '{"seed": ' + "[" * 100_000, "32 levels"),
        ("a.json", json.dumps({"add_tokens": ["a"] * 100_000}), "100,000 values"),
        ("a.json", "{}" + " " * (4 << 20), "4 MiB"),
    ],
    ids=["merges", "long text", "chain", "deep yaml", "deep json", "deeper json", "many values", "large"],
)
def test_a_file_past_a_limit_is_refused(write, refused, name, content, expected):
    message = refused(write(name, content))
    assert message.startswith(f"{name} is ") and f"limit of {expected}" in message


def test_sections_and_flags_have_the_same_limits(write, refused):
    deep = '{"a": ' + "[" * 40 + "]" * 40 + "}"
    assert "chat_template_kwargs is nested beyond the limit of 32" in refused("--chat_template_kwargs", deep)
    write("configs/x.yaml", "mine: {seed: 1}\n" + doubling("x", "[*,*,*,*,*,*,*,*,*]", 6))
    assert "x.yaml is over the limit" in refused("--configs", "mine")


def test_a_data_card_has_them_too(tmp_path):
    from paddle_post.data.containers.folders import _card_configs

    (tmp_path / "README.md").write_text("---\n" + doubling("{a: 1}", "{<<: [*,*,*,*,*,*,*,*,*]}", 5) + "---\n")
    with pytest.raises(InputError, match=r"README\.md.*limit of 100,000 values"):
        _card_configs(tmp_path)


def test_ordinary_anchors_and_the_deepest_nesting_are_read(write, load):
    sources = "".join(f"  - {{<<: *first, path: p{number}}}\n" for number in range(200))
    nested = "[" * 30 + "]" * 30
    text = (
        f"chat_template_kwargs: {{a: &deep {nested}, b: *deep}}\ntrain_datasets:\n  - &first {{path: p, weight: 2}}\n"
    )
    settings = load(write("a.yaml", text + sources))
    assert settings.model.chat_template_kwargs == {"a": json.loads(nested), "b": json.loads(nested)}
    assert [source["weight"] for source in settings.data.train_datasets] == [2] * 201
