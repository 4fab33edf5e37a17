"""A real run's page in Chromium, from a local file and with no host that resolves."""

import json
import shutil

import pytest

from paddle_post.cli import main
from paddle_post.report import rendering
from tests.report.helpers import Page
from tests.tiers import slow
from tests.tiny import make_rows, run, write_rows

FLAGS = """--headless --no-sandbox --disable-gpu --no-first-run --no-proxy-server --disable-background-networking
    --disable-component-update --disable-dev-shm-usage --dump-dom"""


def markup(place):
    """It has no slash, so that it can name a folder."""
    return f"\"'><img src=x onerror=\"document.body.id='ran'\"><marquee id={place}>&amp;"


ROW = markup("row") + "</pre></title><script>document.body.id='ran'</script>"


@pytest.fixture(scope="module")
def browser():
    slow("it starts a browser")
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    return found or pytest.skip("needs Chromium or Chrome on the PATH")


@pytest.fixture(scope="module")
def marked_run(browser, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    # Each pair stands both ways round, so the model must get one of them wrong.
    replies = [("yes " + ROW, "no " + ROW), ("no " + ROW, "yes " + ROW)]
    rows = [{"prompt": ROW, "chosen": chosen, "rejected": rejected} for chosen, rejected in replies]
    sources = [
        {"name": "SOURCE", "path": str(write_rows(folder / "train.jsonl", make_rows(4, 0)))},
        {"name": "plain", "path": str(tiny.train_path)},
    ]
    dev = [{"name": "DEV", "path": str(write_rows(folder / "dev.jsonl", rows))}]
    settings = {"train_dataset_path": None, "train_datasets": sources, "dev_datasets": dev, "do_eval": True}
    settings |= {"eval_replies": 1, "eval_reply_length": 2}
    output = tiny.train(folder / markup("run"), max_steps=2, **settings)
    # The settings refuse such names, but a folder may come from anywhere.
    for name in ("args.json", "data_report.json", "dev_scores.json", "metrics.jsonl"):
        text = (output / name).read_text()
        for place in ("source", "dev"):
            text = text.replace(place.upper(), json.dumps(markup(place))[1:-1])
        (output / name).write_text(text)
    return output


def as_browser_sees(browser, folder, tmp_path):
    assert main(["report", str(folder), "--output", str(tmp_path / "report.html")]) == 0
    options = [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    result = run(browser, *FLAGS.split(), *options, (tmp_path / "report.html").as_uri())
    assert result.returncode == 0, result.stderr
    return Page(result.stdout)


def ids(seen):
    return {attributes["id"] for _, attributes, _ in seen.elements if "id" in attributes}


def test_markup_in_rows_and_names_stays_text(browser, marked_run, tmp_path):
    seen = as_browser_sees(browser, marked_run, tmp_path)
    assert not ids(seen) and not {"script", "img", "marquee"} & {tag for tag, _, _ in seen.elements}
    assert [ROW in text for text in seen.texts("pre")] == [True, False, False, *[True] * 4]  # two are the model's
    assert {markup("run"), markup("source"), "dev " + markup("dev")} <= set(seen.texts("bdi"))
    assert {"Loss", "Reward margin", "Tokens a second"} <= set(seen.texts("figcaption"))
    assert not any({"src", "href"} & attributes.keys() for _, attributes, _ in seen.elements)


def test_unescaped_markup_would_be_seen_and_still_could_not_run(browser, marked_run, tmp_path, monkeypatch):
    real = rendering.Environment
    monkeypatch.setattr(rendering, "Environment", lambda **options: real(**options | {"autoescape": False}))
    assert ids(as_browser_sees(browser, marked_run, tmp_path)) == {"row", "run", "source", "dev"}
