"""`generate`, `compare` and `merge_lora` from Python give what their commands do."""

import inspect
import io
import json
import logging
import shutil
import sys
import weakref

import psutil
import pytest
from datasets import Dataset

import paddle_post as post
from paddle_post.cli import main
from paddle_post.common.log import logger
from paddle_post.parallel.engine import Engine
from tests.tiny import metrics, read_lines, write_rows

SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("api") / "adapter", lora=True, max_steps=2, learning_rate=0.03)


@pytest.fixture
def decoders(monkeypatch):
    """A weak reference to the layers of each model that has been built."""
    built, construct = [], Engine.__init__

    def recording(self, *arguments, **keywords):
        construct(self, *arguments, **keywords)
        built.append(weakref.ref(self.chunks[0]))

    monkeypatch.setattr(Engine, "__init__", recording)
    return built


def trainer(tiny, output, task="SFT", model=None, **keywords):
    return getattr(post, f"{task}Trainer")(
        getattr(post, f"{task}ModelArgument")(model_name_or_path=model or tiny.model()),
        getattr(post, f"{task}DataArgument")(cache_dir=output.with_name("cache")),
        getattr(post, f"{task}TrainingArguments")(output_dir=output, global_batch_size=4, max_steps=1),
        **{"train_rows": tiny.rows[:4]} | keywords,
    )


def test_generate_returns_and_writes_the_commands_replies(tiny, adapter, tmp_path):
    flags = "--prompt Hi --prompt=-x --max_new_tokens 6 --num_samples 2 --seed 0 --top_k 5 --logprobs --system Hush"
    assert main(["generate", str(tiny.model()), str(adapter), *flags.split(), "--output", f"{tmp_path}/theirs"]) == 0
    keywords = {"num_samples": 2, "seed": 0, "top_k": 5, "logprobs": True, "system": "Hush", "top_p": None}
    replies = post.generate([tiny.model(), adapter], ["Hi", "-x"], output=tmp_path / "ours", **keywords, **SHORT)
    lines = read_lines(tmp_path / "theirs")
    assert read_lines(tmp_path / "ours") == lines and len(lines) == 8
    for name, key in {"text": "reply"}.items() | {(key, key) for key in ("row", "sample", "model", "logprobs")}:
        assert [getattr(reply, name) for reply in replies] == [line[key] for line in lines]


def test_a_loaded_model_answers_every_form_of_prompt_without_its_files(tiny, tmp_path, decoders, capsys):
    turns = [{"role": "user", "content": "Hi"}]
    (expected,) = post.generate(tiny.model(), "Hi", **SHORT)
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])
    with post.load_model(copy := shutil.copytree(tiny.model(), tmp_path / "copy"), batch_size=2) as model:
        (copy / "model.safetensors").unlink()
        forms = ["Hi", ["Hi"], iter(["Hi"]), turns, [turns], {"messages": turns}, Dataset.from_dict({"prompt": ["Hi"]})]
        for form in *forms, forms[-1].to_pandas(), file:
            assert [reply.token_ids for reply in model.generate(form, **SHORT)] == [expected.token_ids], form
        assert model.generate(prompts=str(file), **SHORT)[0].text == expected.text
        assert model.generate([{"q": "Hi"}], field_human="q", **SHORT)[0].text == expected.text
        assert model.generate(str(file), **SHORT)[0].prompt == str(file)
        assert model.generate([]) == []
        assert [decoder() is None for decoder in decoders] == [True, False]
        with pytest.raises(post.InputError, match=r"dtype cannot change .* Give it to load_model"):
            model.generate("Hi", dtype="bfloat16")
        with pytest.raises(post.InputError, match="Give a loaded model's name"):
            post.compare(model, prompts=["Hi"])
    assert decoders[1]() is None and capsys.readouterr().out == ""
    with pytest.raises(post.InputError, match="has been unloaded"):
        model.generate("Hi")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_new_token": 5}, "no keyword max_new_token. Did you mean max_new_tokens"),
        ({"do_sample": True}, "no keyword do_sample. Its keywords are .*temperature"),
        ({"max_new_tokens": 0}, "max_new_tokens: '0' is not a whole number of at least 1"),
        ({"max_new_tokens": True}, "max_new_tokens: 'True' is not a whole number"),
        ({"temperature": "hot"}, "temperature: could not convert"),
        ({"raw": "no"}, "raw is 'no'. Make it True or False"),
        ({"dtype": "int8"}, "dtype is 'int8'. Make it one of float32"),
        ({"system": ["a"]}, "system: it takes text, a path or a number, and not a list"),
        ({"raw": True, "system": "a"}, "--system needs the chat template"),
        ({"prompts": ["Hi"]}, "either prompt or prompts"),
        ({"prompt": None}, "either prompt or prompts"),
        ({"prompt": [{"prompt": "Hi"}, {"other": 1}]}, "^Prompt 2: "),
    ],
)
def test_a_bad_keyword_is_named(tiny, keywords, message):
    with pytest.raises(post.InputError, match=message):
        post.generate(tiny.model(), **{"prompt": "Hi"} | keywords)


def test_generate_takes_tools_and_tables_as_objects(tiny):
    def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """

    (reply,) = post.generate(tiny.model(), "Hi", tools=[add], stop="--", **SHORT)
    assert reply.request["tools"][0]["function"]["name"] == "add"


def test_compare_returns_the_commands_file_and_takes_functions(tiny, adapter, tmp_path, capsys):
    (tmp_path / "rewards.py").write_text(
        source := "def size(completion_ids, **_): return list(map(sum, completion_ids))"
    )
    exec(source, names := {})
    flags = f"--prompts {tiny.dev_path} --output {tmp_path}/theirs.json --max_new_tokens 6 --no_cache"
    rewards = f"--reward_funcs {tmp_path}/rewards.py:size agreement --reward_weights 2 0.5"
    assert main(["compare", str(tiny.model()), str(adapter), *flags.split(), *rewards.split()]) == 0
    table, files = capsys.readouterr().out, set(tmp_path.iterdir())
    keywords = {"reward_funcs": [names["size"], "agreement"], "reward_weights": [2, 0.5], "no_cache": True, **SHORT}
    results = post.compare(tiny.model(), adapter, prompts=Dataset.from_list(tiny.dev_rows), **keywords)
    assert results == json.loads((tmp_path / "theirs.json").read_text())
    assert results["models"][1]["rewards"]["size"]["difference"] and f"{results}\n" == table
    assert capsys.readouterr().out == "" and set(tmp_path.iterdir()) == files
    post.compare([tiny.model(), adapter], prompts=tiny.dev_path, output=tmp_path / "ours.json", **keywords)
    assert (tmp_path / "ours.html").read_text() == (tmp_path / "theirs.html").read_text()
    with pytest.raises(post.InputError, match="cache_dir or no_cache, but not both"):
        post.compare(adapter, prompts=["Hi"], cache_dir=tmp_path, no_cache=True)


def test_merge_lora_writes_the_commands_folder(adapter, tmp_path):
    assert main(["merge-lora", str(adapter), f"{tmp_path}/theirs", "--max_shard_size", "40KB"]) == 0
    assert post.merge_lora(adapter, f"{tmp_path}/ours", max_shard_size="40KB") == tmp_path / "ours"
    ours, theirs = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("ours", "theirs")
    )
    assert ours == theirs and "model.safetensors.index.json" in ours


def test_the_chat_lists_its_commands(tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("/help\n"))
    assert main(["generate", str(tiny.model())]) == 0
    out, err = capsys.readouterr()
    assert out == "" and "/reset  Start a new conversation" in err


@pytest.mark.parametrize("task", ["SFT", "DPO", "KTO"])
def test_a_trainer_on_stored_replies_scores_dev_replies_with_a_function(tiny, tmp_path, task):
    def seven(completions, **columns):
        return [7] * len(completions)

    made = trainer(tiny, tmp_path / "run", task, dev_rows=tiny.dev_rows[:2], reward_funcs=seven)
    assert 7 in [value for key, value in made.train().items() if "seven" in key]


def test_trls_arguments_are_answered_with_ours(tiny, tmp_path):
    with pytest.raises(post.InputError) as refusal:
        post.GRPOTrainer(model="a/b", args=None, train_dataset=[], peft_config=None, reward_func=len)
    for ours in "GRPOModelArgument(", "GRPOTrainingArguments", "as train_rows", "lora=True", "mean reward_funcs?":
        assert ours in str(refusal.value)
    with pytest.raises(post.InputError, match=r"model: .*SFTModelArgument.*\n  eval_dataset: Give it as dev_rows"):
        post.SFTTrainer("a/b", eval_dataset=[])
    with pytest.raises(post.InputError, match="writes no replies"):
        trainer(tiny, tmp_path / "rm", "RM", reward_funcs=len)


@pytest.mark.parametrize("task", ["SFT", "DPO", "KTO", "Reward", "GRPO", "Distillation"])
def test_each_of_trls_arguments_is_ours_or_has_advice(task):
    import trl

    from paddle_post.training.trl_arguments import _ADVICE

    ours, theirs = getattr(post, f"{task.replace('Reward', 'RM')}Trainer"), getattr(trl, f"{task}Trainer")
    assert not inspect.signature(theirs).parameters.keys() - inspect.signature(ours).parameters.keys() - _ADVICE.keys()


def test_a_programs_log_level_is_kept(tiny, tmp_path, capfd):
    before, _ = logger.level, tiny.model()
    capfd.readouterr()
    logger.setLevel(logging.WARNING)
    try:
        for name in "first", "second":
            trainer(tiny, tmp_path / name, "DPO").train()
    finally:
        logger.setLevel(before)
    out, err = capfd.readouterr()
    assert metrics(tmp_path / "second") and err == ""
    assert all(line.startswith("Verdict") for line in out.splitlines()), out


def test_a_failed_run_frees_its_model_while_the_error_is_kept(tiny, tmp_path, decoders):
    class Failing(post.Callback):
        def on_step_end(self, run):
            raise post.RunError("no more")

    with pytest.raises(post.RunError) as kept:
        trainer(tiny, tmp_path / "run", callbacks=Failing()).train()
    assert kept.value.__traceback__ and [decoder() for decoder in decoders] == [None]


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc is told to release memory")
def test_a_run_gives_its_memory_back(tiny, tmp_path):
    """The weights take 38 MB, and their gradients and moments three times as much."""
    model, process, during = tiny.model(hidden_size=512, intermediate_size=2560), psutil.Process(), []

    class Measuring(post.Callback):
        def on_step_end(self, run):
            during.append(process.memory_info().rss)

    kept = trainer(tiny, tmp_path / "run", model=model, callbacks=Measuring(), train_rows=tiny.rows[:1])
    kept.train()
    assert during[0] - process.memory_info().rss > 140e6
