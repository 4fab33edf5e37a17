"""The `sample` command: a group of replies for each prompt of a GRPO config, scored by any rewards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.arguments.hints import report_no_effect
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.online_options import OnlineOptions
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.settings import ATTENTION_KEYS
from paddle_post.common.errors import InputError, RunError, is_out_of_memory
from paddle_post.common.log import Progress, logger
from paddle_post.common.ranks import Ranks
from paddle_post.data import Examples, load_datasets
from paddle_post.episodes.toolbox import Toolbox, rewards_with
from paddle_post.evaluation.group_file import VERSION, GroupFile, Stamp
from paddle_post.evaluation.group_lines import LEFT_OUT
from paddle_post.evaluation.line_sampler import LineSampler
from paddle_post.inference.sampling import SAMPLING_KEYS
from paddle_post.parallel.fleet_ranks import join_ranks
from paddle_post.run.inputs import Inputs
from paddle_post.training.start.pinning import agree_on_commits

_READ_KEYS = {
    *SAMPLING_KEYS,
    *(field.name for field in fields(RewardOptions)),
    *(name for name, key in KEYS["grpo"].items() if key.per_source),
    *("model_name_or_path", "model_revision", "tokenizer_name_or_path", "chat_template", "chat_template_kwargs"),
    *("system_prompt", "rename_tokens", "add_tokens", "add_special_tokens", "eos_token", "weight_quantize_algo"),
    *("train_dataset_path", "dataset_name_or_path", "train_datasets", "dev_fraction", "cache_dir"),
    *("max_seq_len", "max_prompt_len", "long_samples", "num_generations", "max_completion_length"),
    *("sampling_batch_size", "seed", "device", "bf16", "fp16", "tensor_parallel_degree", "disable_tqdm"),
}


def sample(settings: Settings, output: Path, overwrite: bool = False, config_files: Sequence[Path] = ()) -> None:
    options, device = settings.sampling, settings.training.device
    ranks = join_ranks(device)
    _check_keys(settings)
    if Inputs(settings, config_files, []).name_of(output):
        raise InputError(f"--output: {output} is one of this command's inputs. Give another file.")
    toolbox = ranks.each(lambda: Toolbox.of(options))
    rewards = ranks.each(lambda: rewards_with(toolbox, options, device, is_optional=True))
    with closing(rewards), closing(GroupFile(output, overwrite)) as file:
        date = ranks.leader(file.first_date)
        agree_on_commits(settings, {}, ranks)
        tools = toolbox.offered if toolbox else None
        datasets = ranks.each(lambda: load_datasets(settings, date, train=True, dev=False, tools=tools))
        prompts = datasets.train
        assert prompts is not None
        if len(set(ranks.gather(prompts.fingerprint))) > 1:
            raise InputError("The ranks read different prompts. Give every node the same files.")
        examples = map(prompts.__getitem__, range(len(prompts)))
        ranks.each(lambda: rewards.check((one.row, one.prompt) for one in examples if one.prompt))

        longest = int(prompts.column("lengths").max())
        sampler = LineSampler(settings, datasets.tokenizer, longest, rewards, toolbox, date)
        stamp = ranks.leader(
            lambda: Stamp(VERSION, date.isoformat(), sampler.digest(prompts), len(prompts), sampler.scoring_digest())
        )
        if ranks.leader(lambda: file.is_finished(stamp)):
            logger.info("%s holds this sample already. With --overwrite it is made again.", output)
            return
        if rewards.names:
            rewards.correctness.announce()
        with ranks.together(), _explaining_out_of_memory(options):
            _write(sampler, prompts, file, stamp, settings, ranks)
        ranks.leader(lambda: _summarise(file.lines(), output, is_scored=bool(rewards.names)))


def _check_keys(settings: Settings) -> None:
    values = settings.as_dict()
    if values["lora_path"]:
        raise InputError("sample does not read lora_path. Give the adapter as model_name_or_path.")
    if values["rollout_func"]:
        raise InputError("sample writes the replies itself, and does not call rollout_func. Set that to null.")
    if isinstance(values["resume_from_checkpoint"], str):
        raise InputError("sample does not read resume_from_checkpoint. Give the checkpoint as model_name_or_path.")
    unset = {name: key.default for name, key in KEYS["grpo"].items()} | dict.fromkeys(ATTENTION_KEYS, True)
    idle = [name for name, value in unset.items() if name not in _READ_KEYS and values[name] != value]
    if any("weight" in source for source in settings.data.train_datasets or ()):
        idle.append("a source's weight")
    report_no_effect(dict.fromkeys(idle, "sample answers each prompt once, and trains nothing"))


def _write(
    sampler: LineSampler, prompts: Examples, file: GroupFile, stamp: Stamp, settings: Settings, ranks: Ranks
) -> None:
    """Samples the remaining blocks.

    They start at the same prompts after a resume, so replies are batched and rounded alike.
    """
    done, size = ranks.leader(lambda: file.open(stamp, sampler.block)), sampler.group_size
    if done:
        logger.info("Resuming after the %d prompts that were answered before.", done)
    with Progress("Sampling", len(prompts) * size, "reply", done * size, settings.training.disable_tqdm) as progress:
        for start in range(done, len(prompts), sampler.block):
            block = [prompts[index] for index in range(len(prompts))[start : start + sampler.block]]
            earlier = ranks.leader(partial(file.earlier_lines, len(block)))
            if lines := earlier and sampler.rescored(block, earlier):
                progress.advance(len(block) * size)
            ranks.leader(partial(file.append, lines or sampler.groups(block, progress), stamp))
    ranks.leader(file.finish)


@contextmanager
def _explaining_out_of_memory(options: OnlineOptions) -> Iterator[None]:
    """Rewords an out-of-memory error with a config's keys, because the model's message names flags of `generate`."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or (error.__context__ and is_out_of_memory(error.__context__))):
            raise
        raise RunError(
            f"Sampling ran out of memory. Try a sampling_batch_size below {options.sampling_batch_size}, "
            "weight_quantize_algo nf4, or more ranks with tensor_parallel_degree."
        ) from None


def _summarise(lines: Iterable[dict[str, Any]], path: Path, is_scored: bool) -> None:
    counts, left_out, total = Counter[str](), Counter[str](), 0.0
    for line in lines:
        scores = line["scores"] or ()
        counts.update(prompts=1, replies=len(line["responses"]), compared=len(set(scores)) > 1)
        marks = {reply["correct"] for reply in line["details"]}
        counts.update(judged=bool(marks - {None}), passed=True in marks, unjudged=marks == {None})
        left_out.update(reply["reason"] for reply in line["left_out"])
        total += sum(scores)
    mean = f", whose mean score is {total / counts['replies']:.4g}" if counts["replies"] else ""
    passed = f", and {counts['passed']} have a correct one, as sft and kto need" if counts["judged"] else ""
    if passed and counts["unjudged"]:
        passed += f". They also take the {counts['unjudged']} whose replies are only graded"
    compared = f"{counts['compared']} of the prompts have replies that differ in score, as dpo, kto and rm need"
    uses = f"{mean}. {compared}{passed}"
    if not is_scored:
        uses = ". They have no scores, as reward_funcs is not set, so sft and distill train on all of them"
    logger.info("%s has %d prompts and %d replies%s.", path, counts["prompts"], counts["replies"], uses)
    for reason, count in left_out.items():
        logger.warning("%d more replies are under `left_out`, where no task reads them: %s.", count, LEFT_OUT[reason])
