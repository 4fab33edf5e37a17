"""The manual: its generated page, its links, and the configs that its pages open with."""

import json
import re
import runpy
import shlex
import shutil

import pytest

from paddle_post.arguments import TASKS
from paddle_post.arguments.keys import KEYS
from paddle_post.cli import main
from tests.shared_data import ROOT
from tests.tiny import metrics, weights

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
INDEX = (DOCS / "README.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def links(text):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", text)


JOB_PAGES = links(INDEX.split("\n## Train a model\n")[1].split("\n## ")[0])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_key_reference_is_current_and_whole():
    text = (DOCS / "keys.md").read_text()
    assert text == runpy.run_path(str(ROOT / "tools" / "key_reference.py"))["page"](), "run tools/key_reference.py"
    assert sorted(re.findall(r"^\| `(\w+)`", text, re.MULTILINE)) == sorted(set().union(*KEYS.values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in links(prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_index_lists_every_page_and_a_job_page_for_every_task():
    assert sorted([*links(INDEX), "README.md"]) == sorted(page.name for page in DOCS.glob("*.md"))
    assert {commands(opening(page))[0][0] for page in JOB_PAGES} == set(TASKS)


@pytest.fixture
def checkout(tiny, tmp_path, monkeypatch):
    """The example data, and tiny models in folders that have the hub models' names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle_post.arguments.settings.user_cache_path", tmp_path.joinpath)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copytree(tiny.model(), tmp_path / MODEL)
    shutil.copytree(tiny.model(seed=1), tmp_path / MODEL.replace("135M", "360M"))
    return tmp_path


def opening(page):
    return (DOCS / page).read_text().split("\n## ")[0]


def commands(text):
    return [shlex.split(line) for line in re.findall(r"^paddle-post (.*)", text.replace("\\\n", " "), re.MULTILINE)]


def save_files(text, folder):
    """Each YAML block whose first line is a comment with a file's name."""
    for content, name in re.findall(r"^```yaml\n(# (\S+)\n.*?)^```", text, re.MULTILINE | re.DOTALL):
        (folder / name).write_text(content)


@pytest.mark.parametrize("page", JOB_PAGES)
def test_a_job_page_opens_with_a_config_that_trains(page, checkout):
    save_files(opening(page), checkout)
    training, *others = commands(opening(page))
    assert main([*training, "--max_steps", "2"]) == 0
    (output,) = (checkout / "output").iterdir()
    norms = metrics(output, "grad_norm")
    assert list(norms) == [1, 2] and all(norms.values()) and weights(output)
    assert [main(words) for words in others] == [0] * len(others)


def test_the_task_file_of_the_evaluation_page_runs(checkout, capsys, monkeypatch):
    pytest.importorskip("lm_eval", reason="the extra [eval] is not installed")
    monkeypatch.setattr("paddle_post.cli.model_flags.user_cache_path", checkout.joinpath)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", checkout / "datasets")
    text = (DOCS / "evaluation.md").read_text().split("\n## Your own task\n")[1].split("\n## ")[0]
    save_files(text, checkout)
    assert [main(words) for words in commands(text)] == [0]
    assert re.search(r"\| direct_answers +\| acc +\| 40 ", capsys.readouterr().out)


def test_the_tutorial_runs(checkout, monkeypatch):
    monkeypatch.setattr("paddle_post.cli.model_flags.user_cache_path", checkout.joinpath)
    text = (DOCS / "tutorial.md").read_text()
    save_files(text, checkout)
    for words in commands(text):
        assert main(words) == 0, words
    report = json.loads((checkout / "output/help_desk/data_report.json").read_text())["train"]
    assert (report["rows_read"], report["dropped"]["tie"]) == (61, 1)
    compared = json.loads((checkout / "output/compared.json").read_text())
    assert compared["prompts"] == 15 and list(compared["models"][1]["rewards"]) == ["agreement", "pattern"]
    assert (checkout / "output/help_desk.html").exists()
