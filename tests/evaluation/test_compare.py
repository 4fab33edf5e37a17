"""`compare`, and `score` on what `generate` wrote."""

import html
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from paddle_post.data.conversation import Message
from paddle_post.evaluation import answers
from paddle_post.evaluation.compare import chat_client, endpoint
from paddle_post.evaluation.compare.judges import USUAL_CRITERIA, ballot
from tests.evaluation.commands import command, edited, untied
from tests.evaluation.test_generate import Oracle, user
from tests.oracles import sequence_logp
from tests.tiny import read_lines, write_rows

QUESTIONS = [f"<b>{word}</b> {number}?" for number in range(4) for word in ("red", "cat", "sky")]
TOKENS = 8


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """The second often stops."""
    other = tiny.model(tie_word_embeddings=False, seed=1)
    folder = tmp_path_factory.mktemp("compare") / "stops"
    return untied(tiny), edited(other, folder, generation_config={"eos_token_id": list(range(0, 259, 9))})


@pytest.fixture
def compare(models, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "level": len(text)} for text in QUESTIONS])

    def run(*flags, models=models, prompts=path, status=0):
        output = tmp_path / "out.json"
        fixed = (
            "--prompts",
            prompts,
            "--output",
            output,
            "--max_new_tokens",
            TOKENS,
            "--cache_dir",
            tmp_path / "cache",
        )
        run.out, run.err = command(capsys, "compare", *models, *fixed, *flags, status=status)
        return None if status else json.loads(output.read_text())

    return run


def test_means_are_those_of_transformers_greedy_replies_scored_by_hand(models, compare, tmp_path):
    (tmp_path / "own.py").write_text(
        "def sums(completion_ids, level): return [sum(ids) / n for ids, n in zip(completion_ids, level)]"
    )
    flags = ("--reward_pattern", "[a-z]", "--reward_weights", "1", "100")
    found = compare("--reward_funcs", f"{tmp_path}/own.py:sums", "pattern", *flags)
    by_hand = []
    for folder, summary in zip(models, found["models"], strict=True):
        oracle = Oracle(folder)
        ends = {258, *np.atleast_1d(oracle.model.generation_config.eos_token_id).tolist()}
        sampled = [oracle.ids([user(text)], TOKENS, eos_token_id=sorted(ends)) for text in QUESTIONS]
        replies = [ids[:-1] if ids[-1] in ends else ids for ids in sampled]
        sums = np.array([sum(ids) / len(text) for ids, text in zip(sampled, QUESTIONS, strict=True)])
        letters = np.array([bool(re.search("[a-z]", oracle.tokenizer.decode(ids, True))) for ids in replies])
        by_hand.append(sums + 100 * letters)
        means = {name: figures["mean"] for name, figures in summary["rewards"].items()}
        assert means == pytest.approx(
            {"sums": sums.mean(), "pattern": letters.mean(), "weighted total": by_hand[-1].mean()}
        )
        assert summary["mean_tokens"] == np.mean(list(map(len, replies)))
        assert summary["never_stopped"] == np.mean([ids[-1] not in ends for ids in sampled])
        assert summary["name"] == str(folder)
    total = found["models"][1]["rewards"]["weighted total"]
    assert total["low"] < total["difference"] == pytest.approx(np.mean(by_hand[1] - by_hand[0]))
    assert total["win_rate"] == pytest.approx(np.mean(by_hand[1] > by_hand[0])) and 0 < summary["never_stopped"] < 1
    assert "never stopped" in compare.out


def test_the_page_has_the_largest_changes_first_and_keeps_text_as_text(compare, tmp_path):
    found = compare("--reward_funcs", "length")
    change = {one["row"]: np.ptp([own["rewards"]["length"] for own in one["models"]]) for one in found["replies"]}
    page = (tmp_path / "out.html").read_text()
    shown = [change[int(row)] for row in re.findall(r"<h5>Row (\d+)", page)]
    assert shown == sorted(change.values(), reverse=True) != list(change.values())
    assert "<b>" not in page and html.escape(QUESTIONS[0]) in page


def test_a_model_beside_itself_is_a_tie_even_when_it_samples(models, compare):
    flags = ("--reward_funcs", "length,pattern", "--reward_pattern", "a", "--temperature", 1, "--num_samples", 2)
    found = compare(*flags, models=[models[1]] * 2)
    for figures in found["models"][1]["rewards"].values():
        assert [figures[key] for key in ("difference", "low", "high", "win_rate", "verdict")] == [0, 0, 0, 0.5, "tie"]
    first, second = (entry["models"][0]["reply"] for entry in found["replies"][:2])
    assert first != second and (found["prompts"], len(found["replies"])) == (12, 24)


def test_a_stopped_comparison_goes_on_and_a_finished_one_loads_no_model(compare, monkeypatch, tmp_path):
    add, added = answers.AnswerCache.add, []

    def add_then_stop(cache, new):
        add(cache, new)
        added.extend(new)
        if len(QUESTIONS) < len(added) == len(QUESTIONS) + len(new):
            raise KeyboardInterrupt

    monkeypatch.setattr(answers.AnswerCache, "add", add_then_stop)
    compare("--reward_funcs", "length", status=130)
    assert len(added) < 2 * len(QUESTIONS)
    resumed = compare("--reward_funcs", "length")
    assert len(added) == 2 * len(QUESTIONS)
    monkeypatch.setattr(answers.AnswerCache, "add", add)
    assert resumed == compare("--reward_funcs", "length", "--cache_dir", tmp_path / "fresh")
    assert resumed != compare("--reward_funcs", "length", "--max_new_tokens", 3)
    monkeypatch.setattr("paddle_post.inference.loading.load_prefiller", None)
    assert compare("--reward_funcs", "pattern", "--reward_pattern", "a")["prompts"] == len(QUESTIONS)


def test_a_raters_sheet_is_scored_against_its_winners_and_few_prompts_are_called_so(compare, tmp_path):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(f"prompt,reply_a,reply_b,winner\none,a1,b1,B\ntwo,a2,b2,A\nthree,a3,b3,tie\n{'x' * 99},a,b,A\n")
    found = compare("--max_length", 60, prompts=sheet)
    assert [entry["answer"] for entry in found["replies"]] == ["b1", "a2", "a3"]
    assert list(found["models"][0]["rewards"]) == ["agreement"] and found["rows_too_long"] == [4]
    assert "too few prompts" in compare.out and "1 of 4 prompts are left out" in compare.err


@pytest.fixture(scope="module")
def reward_model(tiny, tmp_path_factory):
    """It held out some rows of a file of its own."""
    folder = tmp_path_factory.mktemp("rm")
    rows = [{"prompt": text, "chosen": f"Yes {number}", "rejected": "No"} for number, text in enumerate(QUESTIONS)]
    data = {"train_dataset_path": write_rows(folder / "rows.jsonl", rows), "dev_fraction": 0.3, "do_eval": True}
    return tiny.train(folder / "rm", "rm", max_steps=1, **data)


def test_a_runs_folder_stands_for_the_rows_that_it_held_out(compare, reward_model):
    found = compare("--reward_funcs", reward_model, prompts=reward_model)
    (dev,) = json.loads((reward_model / "dev_scores.json").read_text())["sets"].values()
    rows = [entry["row"] for entry in found["replies"]]
    assert len(rows) == 4 and rows == [one["row"] for one in dev["examples"]]
    assert [(one["prompt"], one["answer"]) for one in found["replies"]] == [
        (QUESTIONS[n - 1], f"Yes {n - 1}") for n in rows
    ]
    assert found["models"][1]["rewards"]["rm"]["difference"]

    path = reward_model.parent / "rows.jsonl"
    before = path.read_text()
    path.write_text(before.replace("red", "blue"))
    compare(prompts=reward_model, status=2)
    path.write_text(before)
    assert "has changed" in compare.err


def test_score_reads_what_generate_wrote_with_its_whole_prompts(tiny, models, reward_model, tmp_path, capsys):
    chats = [row["prompt"] for row in tiny.rows[:4]]
    assert max(map(len, chats)) > 2
    prompts, replies = write_rows(tmp_path / "in.jsonl", [{"messages": chat} for chat in chats]), tmp_path / "out.jsonl"
    writers = models[0], tiny.model(tie_word_embeddings=False, seed=1)
    for _ in range(2):  # it replaces its own file
        command(capsys, "generate", *writers, "--prompts", prompts, "--max_new_tokens", 5, "--output", replies)
    written, oracle = (
        read_lines(replies),
        Oracle(reward_model, AutoModelForSequenceClassification.from_pretrained(reward_model)),
    )

    def scores(task, model):
        config = tiny.config(
            tmp_path / "run", model_name_or_path=model, train_dataset_path=replies, output_dir=reward_model
        )
        out, _ = command(capsys, "score", task, config, "--output", tmp_path / "scores.jsonl")
        assert f"Scored by {model}: 8 replies" in out
        return read_lines(tmp_path / "scores.jsonl"), out

    lines, out = scores("rm", reward_model)
    wholes = [[*chats[line["row"] - 1], {"role": "assistant", "content": line["reply"]}] for line in written]
    ids = [oracle.tokenizer.apply_chat_template(whole, return_dict=True)["input_ids"] for whole in wholes]
    expected = np.array([oracle.model(torch.tensor([own])).logits.item() for own in ids])
    assert [line["rewards"][0] for line in lines] == pytest.approx(expected, abs=1e-5)
    assert [(line["model"], line["prompt_row"]) for line in lines] == [(line["model"], line["row"]) for line in written]
    assert (
        f"{writers[1]}: 4 scored, mean reward {expected[1::2].mean():.4f}, {np.diff(expected)[::2].mean():+.4f}" in out
    )
    assert "not the model that was trained" not in out

    lines, out = scores("dpo", models[0])
    oracle = Oracle(models[0])
    cut_off = [line["finish"] == "length" for line in written]
    assert any(cut_off) and [line["cut_off"] for line in lines] == cut_off
    for line, whole in zip(lines, wholes, strict=True):
        reply = oracle.prompt(whole[-1]["content"]) + ([] if line["cut_off"] else [258])
        assert line["logps"] == pytest.approx([sequence_logp(oracle.model, oracle.prompt(whole[:-1]), reply).item()])
    assert "not the model that was trained" in out


def test_a_local_judge_weighs_the_two_letters_in_both_orders(models, compare, tmp_path):
    prompts = write_rows(tmp_path / "two.jsonl", [{"prompt": text} for text in QUESTIONS[:2]])
    found, oracle = compare("--judge", models[0], prompts=prompts), Oracle(models[0])

    def chance_of_a(*arguments):
        start = oracle.prompt([user(f"{ballot(USUAL_CRITERIA, *arguments)} Answer A or B.")])
        start += oracle.prompt("The better one is reply ")
        return (
            torch.stack([sequence_logp(oracle.model, start, oracle.prompt(one)) for one in "AB"]).softmax(0)[0].item()
        )

    for entry in found["replies"]:
        turns, (first, other) = (Message("user", entry["prompt"]),), (own["reply"] for own in entry["models"])
        expected = (chance_of_a(turns, other, first) + 1 - chance_of_a(turns, first, other)) / 2
        assert entry["models"][1]["rewards"]["judge"] == pytest.approx(expected, abs=1e-6)
        assert abs(expected - 0.5) > 1e-5


@pytest.fixture
def server(monkeypatch):
    """Its `judge` gets the question and how often it has been asked, and gives a text, a status, or None to hang."""
    monkeypatch.setattr(chat_client, "BACKOFF", 0)
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][0]["content"]
            mock.asked[text] += 1
            mock.seen.add((self.path, self.headers["Authorization"], body["model"]))
            if (answer := mock.judge(text, mock.asked[text])) is None:
                ended.wait()
                return
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.asked, mock.seen = Counter(), set()
        mock.flags = ("--judge", f"http://127.0.0.1:{mock.server_port}/v1/", "--judge_model", "wise")
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        ended.set()
        mock.shutdown()


def prefers_shorter(text, _):
    a, b = (len(re.search(f"<reply_{side}>\n(.*)\n</reply_{side}>", text, re.DOTALL)[1]) for side in "ab")
    return f"Is it [[B]]? No, [[{'A' if a < b else 'B' if b < a else 'tie'}]]"


def test_a_judge_that_always_prefers_the_first_reply_gives_a_tie(compare, server):
    server.judge = lambda *_: "[[A]]"
    figures = compare(*server.flags)["models"][1]["rewards"]["judge"]
    assert [figures[key] for key in ("mean", "difference", "win_rate", "verdict")] == [0.5, 0, 0.5, "tie"]
    assert figures["order_decided"] == len(QUESTIONS) and "hardly tell" in compare.out
    assert server.seen == {("/v1/chat/completions", "Bearer secret", "wise")}


def test_a_failing_judge_is_retried_then_counted_and_loses_nothing(compare, server):
    def flaky(text, tries):
        if QUESTIONS[0] in text:
            return None
        if QUESTIONS[1] in text:
            return "Bananas."
        return prefers_shorter(text, tries) if tries > 2 else (503, "")[tries - 1]

    server.judge = flaky
    found = compare(*server.flags, "--judge_timeout", 0.7, "--judge_concurrency", 8)
    shares = [
        (1 + np.sign(len(a["reply"]) - len(b["reply"]))) / 2 for a, b in (one["models"] for one in found["replies"])
    ]
    assert [entry["models"][1]["rewards"]["judge"] for entry in found["replies"]] == [None, None, *shares[2:]]
    figures = found["models"][1]["rewards"]["judge"]
    assert (figures["unscored"], figures["mean"]) == (2, pytest.approx(np.mean(shares[2:])))
    assert set(server.asked.values()) == {3} and "judge left 2 of 12 replies of" in compare.out
    assert (
        "2 of 24 questions: no answer within" in compare.err and "2 of 24 questions: its answer had no" in compare.err
    )

    server.judge, server.asked = prefers_shorter, Counter()
    figures = compare(*server.flags)["models"][1]["rewards"]["judge"]
    assert server.asked.total() == 1 + 4  # the trial question, and the two prompts in both orders
    assert figures["unscored"] == 0 and figures["win_rate"] == pytest.approx(np.mean(shares)) != 0.5


def test_a_judge_that_is_down_is_given_up_and_one_that_refuses_the_key_stops_the_command(compare, server, monkeypatch):
    monkeypatch.setattr(endpoint, "_FAILURES_TO_GIVE_UP", 2)
    server.judge = lambda *_: 500
    figures = compare(*server.flags, "--judge_concurrency", 1)["models"][1]["rewards"]["judge"]
    assert (figures["mean"], figures["verdict"]) == (None, "not scored") and "it was not asked" in compare.err
    server.judge = lambda *_: 401
    compare(*server.flags, status=2)
    assert "HTTP 401" in compare.err and "secret" not in compare.err


def test_bad_input_is_refused_before_a_model_loads(compare, monkeypatch, tmp_path):
    monkeypatch.setattr("paddle_post.inference.loading.load_prefiller", None)
    (tmp_path / "mine.html").write_text("<p>Mine</p>")
    for flags, message in {
        ("--reward_funcs", "math"): "no row has one",
        ("--reward_funcs", "length", "--reward_weights", "heavy"): "--reward_weights must be",
        ("--reward_length", "9"): "needs --reward_funcs",
        ("--judge_model", "wise"): "needs a URL",
        ("--judge", "http://127.0.0.1:port/v1"): "is not a URL",
        ("--judge", tmp_path): "--judge: ",
        ("--output", tmp_path / "rows.jsonl"): "not an earlier output",
        ("--output", tmp_path / "mine.json"): "mine.html exists",
        ("--prompts", tmp_path): "holds no run",
        ("--max_length", "5"): "No prompt leaves room",
    }.items():
        compare(*flags, status=2)
        assert message in compare.err


def test_questions_that_always_fail_do_not_end_the_judging(compare, server, monkeypatch):
    monkeypatch.setattr(endpoint, "_FAILURES_TO_GIVE_UP", 2)
    server.judge = lambda text, tries: 400 if any(one in text for one in QUESTIONS[:3]) else "[[A]]"
    figures = compare(*server.flags, "--judge_concurrency", 1)["models"][1]["rewards"]["judge"]
    assert (figures["unscored"], figures["verdict"]) == (3, "too few prompts to tell")


def test_a_run_and_its_base_are_asked_alike_or_a_note_says_so(tiny, compare, tmp_path):
    template = "{{ tone }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    base = edited(tiny.model(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(template)
    settings = {"dev_dataset_path": tiny.dev_path, "do_eval": True, "chat_template_kwargs": {"tone": "curt"}}
    run = tiny.train(tmp_path / "run", model_name_or_path=base, **settings)
    for prompts, differs in (({"prompts": run}, False), ({}, True)):
        notes = compare("--reward_funcs", "length", models=(base, run), **prompts)["notes"]
        assert any("in other words" in note for note in notes) == differs


def test_kept_replies_get_the_scores_of_an_edited_reward(compare, tmp_path):
    means = []
    for value in (1, 2):
        (tmp_path / "own.py").write_text(f"def fixed(prompts): return [{value}] * len(prompts)")
        means.append(compare("--reward_funcs", f"{tmp_path}/own.py:fixed")["models"][0]["rewards"]["fixed"]["mean"])
    assert means == [1, 2]
