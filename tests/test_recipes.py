"""The commands of docs/recipes.md as they are written, on toy models and rows that lie under the recipes' names."""

import json
import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer

from paddle_post.arguments import TASKS
from paddle_post.cli import main
from paddle_post.episodes.schemas import function_schema
from tests.models.families import folder_of
from tests.online.jobs import ending_often
from tests.shared_data import ROOT
from tests.tiny import make_rows, metrics, read_lines, weights, write_model, write_rows

PAGE = (ROOT / "docs" / "recipes.md").read_text()
TOY_SIZE = ["--max_steps", "3", "--warmup_ratio", "0", "--global_batch_size", "4", "--max_seq_len", "2048"]
LLAMA_TOKENS = [
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|reserved_special_token_0|>", "<|reserved_special_token_1|>"),
]
SUMS_TASK = {
    "task": "sums",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}


def commands(title):
    section = re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL).group(1)
    lines = re.findall(r"^paddle-post (.*)", section.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def follow(title, **flags_by_command):
    for words in commands(title):
        assert main([*words, *(TOY_SIZE if words[0] in TASKS else flags_by_command.get(words[0], []))]) == 0, words


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for split in ("train", "dev"):
        name = f"examples/direct_answers/{split}.jsonl"
        put(tmp_path / name, read_lines(ROOT / name)[:8])
    return tmp_path


def put(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, rows)


def exchanges(count, seed):
    """A question with its better and its worse reply."""
    rows = enumerate(make_rows(count, seed))
    return [(f"{seed}.{n}?", row["chosen"][0]["content"], row["rejected"][0]["content"]) for n, row in rows]


def transcripts(count, seed):
    turns = "\n\nHuman: {}\n\nAssistant: {}".format
    return [{"chosen": turns(ask, good), "rejected": turns(ask, bad)} for ask, good, bad in exchanges(count, seed)]


def sources(output):
    return json.loads((output / "data_report.json").read_text())["train"]["sources"]


def test_the_page_runs_every_recipe():
    used = re.findall(r"^paddle-post \w+ --configs (\w+)", PAGE, re.MULTILINE)
    assert set(used) - {"defaults_rm"} == set(yaml.safe_load((ROOT / "configs" / "recipes.yaml").read_text()))


def test_sft_then_dpo(tiny, here):
    base = shutil.copytree(tiny.model(), here / "HuggingFaceTB/SmolLM2-135M")
    for seed, name in enumerate(["sft", "dpo", "dev"]):
        put(here / f"data/hh/{name}.jsonl", transcripts(8, seed))
    follow("SFT, then DPO")
    sft, dpo = here / "output/pipeline_sft", here / "output/pipeline_dpo"
    assert metrics(sft, "eval_loss")[3] < metrics(sft, "eval_loss")[0]
    assert metrics(dpo)[1] == pytest.approx(np.log(2)) and metrics(dpo, "eval_rewards/margins")[3] != 0

    def distance(one, other):
        return sum(np.linalg.norm(value - weights(other)[name]) for name, value in weights(one).items())

    assert 0 < distance(dpo, sft) < distance(dpo, base)


def test_lora(tiny, here):
    base = shutil.copytree(tiny.model(), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    follow("LoRA", generate=["--max_new_tokens", "4"])
    assert json.loads((here / "output/lora_dpo/adapter_config.json").read_text())["r"] == 16
    start, merged = weights(base), weights(here / "output/lora_merged")
    changed = {name for name in start if (merged[name] != start[name]).any()}
    assert changed == {name for name in start if "_proj" in name}


def test_a_mixture_of_experts(tiny, here):
    shutil.copytree(folder_of("granitemoe", tiny), here / "ibm-granite/granite-3.1-1b-a400m-instruct")
    follow("A mixture of experts")
    output = here / "output/experts_lora_dpo"
    assert metrics(output, "eval_rewards/margins")[3] != 0 and metrics(output, "experts/max_load")
    assert any(values.any() for name, values in weights(output).items() if "experts.lora_B" in name)


def test_kto(tiny, here):
    shutil.copytree(tiny.model(), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    follow("KTO")
    output = here / "output/feedback_kto"
    assert json.loads((output / "data_report.json").read_text())["train"]["examples"] == 2 * 8
    assert metrics(output)[1] == pytest.approx(0.5) and metrics(output, "eval_loss")[3] != pytest.approx(0.5)


def test_a_reward_model_on_mixed_sources(tiny, here):
    shutil.copytree(tiny.model(), here / "Qwen/Qwen2.5-1.5B-Instruct")
    for seed, (split, hh_split) in enumerate([("train", "train"), ("validation", "test")]):
        put(here / f"Anthropic/hh-rlhf/helpful-base/{hh_split}.jsonl", transcripts(4, seed))
        messages, scored = [], []
        for ask, *replies in exchanges(4, 2 + seed):
            tree = {"message_tree_id": ask, "lang": "en"}
            messages.append(tree | {"message_id": ask, "parent_id": None, "role": "prompter", "text": ask})
            for rank, reply in enumerate(replies):
                place = {"message_id": f"{ask}{rank}", "parent_id": ask, "rank": rank}
                messages.append(tree | place | {"role": "assistant", "text": reply})
                scored.append({"prompt": f"Rate {ask}", "response": reply, "helpfulness": 4 - rank})
        put(here / f"OpenAssistant/oasst1/data/{split}.jsonl", messages)
        put(here / f"nvidia/HelpSteer2/{split}.jsonl", scored)
    follow("A reward model on mixed sources")
    output = here / "output/mixed_rm"
    found = {name: (source["examples"], source["share"]) for name, source in sources(output).items()}
    assert found == {"hh": (4, 0.5), "oasst": (4, 0.25), "helpsteer": (4, 0.25)}
    assert all(list(metrics(output, f"eval_{name}_loss")) == [3] for name in found)
    assert "score.weight" in weights(output)


def test_reasoning_then_the_suite(here):
    model = write_model(here / "meta-llama/Llama-3.1-8B", vocab_size=259 + len(LLAMA_TOKENS))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(LLAMA_TOKENS)
    tokenizer.save(str(model / "tokenizer.json"))
    for seed, split in enumerate(["math", "code", "science", "chat"]):
        rows = [
            {"input": [{"role": "user", "content": ask}], "output": f"<think>{thought}</think>{answer}"}
            for ask, answer, thought in exchanges(2, seed)
        ]
        put(here / f"nvidia/Llama-Nemotron-Post-Training-Dataset/SFT/{split}/{split}.jsonl", rows)
    replies = ["<think>one</think>1", "<think>two</think>2", "<think>three</think>3", "<think>cut off"]
    chats = [[{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": text}] for n, text in enumerate(replies)]
    put(here / "open-thoughts/OpenThoughts3-1.2M/data/train.jsonl", [{"conversations": chat} for chat in chats])

    training, evaluation = commands("Reasoning, then evaluation")
    assert main([*training, *TOY_SIZE]) == 0
    output = here / "output/reasoning_sft"
    shares = {name: source["share"] for name, source in sources(output).items()}
    assert shares == {"nemotron": 0.75, "openthoughts": 0.25}
    assert sources(output)["openthoughts"]["dropped"]["unclosed_thinking"] == 1
    saved = Tokenizer.from_file(str(output / "tokenizer.json"))
    assert saved.encode("<|start_think|><|end_think|>").ids == [262, 263] and saved.get_vocab_size() == 264
    assert main(["inspect", "sft", "--configs", "reasoning_sft", "--json", "rows.jsonl"]) == 0
    paths = [line["paths"][0] for line in read_lines(here / "rows.jsonl")]
    assert paths and all(path["scored"][path["input_ids"].index(token)] for path in paths for token in (262, 263))

    # The suite's own data is on the hub.
    place = evaluation.index("--tasks") + 1
    assert (ROOT / "paddle_post/evaluation/suites" / f"{evaluation[place]}.yaml").exists()
    evaluation[place] = "sums.yaml"
    put(here / "sums.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(3)])
    data = {"data_files": {"test": str(here / "sums.jsonl")}, "cache_dir": str(here / "cache")}
    (here / "sums.yaml").write_text(yaml.safe_dump(SUMS_TASK | {"dataset_kwargs": data}))
    assert main([*evaluation, "--gen_kwargs", "max_gen_toks=4"]) == 0
    samples = read_lines(here / "output/reasoning_eval/samples.jsonl")
    assert len(samples) == 3 and all("<|start_header_id|>assistant" in str(line["arguments"]) for line in samples)


def test_grpo(tiny, here, monkeypatch):
    shutil.copytree(tiny.model(), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr("sys.argv", ["write.py", "data/arithmetic"])
    runpy.run_path(str(ROOT / "examples/arithmetic/write.py"), run_name="__main__")
    train, dev = (read_lines(here / f"data/arithmetic/{split}.jsonl") for split in ("train", "dev"))
    assert len({tuple(re.findall(r"\d+", row["prompt"][-1]["content"])) for row in train + dev}) == 1200
    put(here / "data/arithmetic/dev.jsonl", dev[:3])
    follow("GRPO", compare=["--max_new_tokens", "4"])
    assert list(metrics(here / "output/arithmetic_grpo", "eval_rewards/math/mean")) == [0, 3]
    assert json.loads((here / "output/arithmetic.json").read_text())["prompts"] == 3
    assert json.loads((here / "output/arithmetic_grpo/data_report.json").read_text())["dev"]["prompts_in_train"] == 0


def test_distillation(tiny, here, monkeypatch, capsys):
    shutil.copytree(ending_often(tiny.model()), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(ending_often(tiny.model(seed=1)), here / "HuggingFaceTB/SmolLM2-360M-Instruct")
    put(here / "data/arithmetic/train.jsonl", [{"prompt": f"{number} + 1?"} for number in range(12)])
    put(here / "data/arithmetic/dev50.jsonl", [{"prompt": f"{number} + 2?"} for number in range(6)])
    follow("Distillation")
    files = ["output/teacher_replies_sft.kl.jsonl", "output/arithmetic_distill.kl.jsonl"]
    monkeypatch.setattr("sys.argv", ["closeness.py", *files])
    capsys.readouterr()
    runpy.run_path(str(ROOT / "examples/distillation/closeness.py"), run_name="__main__")
    assert capsys.readouterr().out.count("from the first (95%") == 2
    assert metrics(here / "output/arithmetic_distill", "kl/reverse") and metrics(here / "output/teacher_replies_sft")


def test_an_agent_with_a_calculator(tiny, here, monkeypatch):
    shutil.copytree(tiny.model(), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.syspath_prepend(shutil.copytree(ROOT / "examples/calculator", here / "examples/calculator"))
    monkeypatch.setattr("sys.argv", ["write.py", "data/calculator"])
    script = runpy.run_path("examples/calculator/write.py", run_name="__main__")
    warmup, train, dev = (read_lines(here / f"data/calculator/{name}.jsonl") for name in ("warmup", "train", "dev"))
    questions = [(row.get("prompt") or row["messages"])[0]["content"] for row in warmup + train + dev]
    assert len({tuple(re.findall(r"\d+", question)) for question in questions}) == 712
    assert warmup[0]["tools"] == [function_schema(script["calculate"], "calculate")["function"]]
    for name, rows in ("train", train), ("dev", dev):
        put(here / f"data/calculator/{name}.jsonl", rows[:4])
    follow("An agent with a calculator", compare=["--max_new_tokens", "4"])
    assert list(metrics(here / "output/calculator_grpo", "tools/call_frequency")) == [1, 2, 3]
    compared = json.loads((here / "output/calculator.json").read_text())
    assert compared["prompts"] == 4 and list(compared["models"][1]["rewards"]) == ["exact_match", "right_call"]
