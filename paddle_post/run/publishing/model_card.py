"""The model card: what the result is, how it was made, and how it did."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from paddle_post.arguments import TASKS, Settings
from paddle_post.arguments.keys import KEYS
from paddle_post.common.files import atomic_file
from paddle_post.common.log import logger
from paddle_post.common.ownership import is_ours, marked
from paddle_post.common.tables import markdown_table
from paddle_post.data.sources import train_sources
from paddle_post.run.publishing.lineage import Lineage, is_on_hub, public_name
from paddle_post.run.verdict.verdict import Verdict

CARD_NAMES = ("README.md", "model_card.md")  # the second where the user has a README.md there
_MARK = "<!-- Written by paddle-post. Remove this line, and no run will replace the file. -->"
CARD_SIGNATURE = marked(_MARK.encode())
_ALWAYS_SHOWN = "learning_rate lr_scheduler_type max_seq_len seed dpo_loss_type dpo_beta kto_beta"
_SHOWN_WHEN_SET = """
    global_batch_size per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps warmup_steps
    warmup_ratio min_lr weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 long_samples
    train_on_inputs last_turn_only lora lora_rank lora_alpha lora_dropout lora_target_modules lora_modules_to_save
    rslora rslora_plus lora_plus_scale layerwise_lr_decay_bound mix_strategy num_samples_each_epoch system_prompt"""
_BASE_MODEL = re.compile(r"^base_model: (\S+)$", re.MULTILINE)


def written_cards(folder: Path) -> list[Path]:
    return [folder / name for name in CARD_NAMES if is_ours(folder / name, CARD_SIGNATURE)]


def write_model_card(
    settings: Settings,
    data_report: Mapping[str, Any],
    lines: Sequence[Mapping[str, Any]],
    result: Mapping[str, float],
    total_steps: int,
    base: str,
    verdict: Verdict | None = None,
) -> None:
    """`base` is the model under any adapter, as an adapter records it."""
    folder, step = settings.output_dir, int(result["model_step"])
    free = [*written_cards(folder), *(folder / name for name in CARD_NAMES if not (folder / name).exists())]
    if not free:
        logger.warning("No model card is written, as %s already holds your %s.", folder, " and ".join(CARD_NAMES))
        return
    lineage = Lineage.of(settings.model, base)
    ancestor = _ancestor(Path(base)) if lineage.is_local else None
    sections = [
        f"---\n{yaml.safe_dump(_metadata(settings, lineage, ancestor), sort_keys=False)}---\n{_MARK}",
        f"# {_code(folder.resolve().name)}",
        _what_it_is(settings, lineage, ancestor),
        _which_weights(settings, result, max((line["step"] for line in lines), default=step), total_steps),
        *_verdict(verdict),
        *_data(settings, data_report),
        *_results(lines, step),
        *_settings(settings),
        "## Limits",
        "The licences of the base model and of the data apply. Nothing but the figures above was measured in training.",
    ]
    with atomic_file(free[0]) as file:
        file.write("\n\n".join(map(str.rstrip, sections)).encode(errors="replace") + b"\n")


def _ancestor(folder: Path) -> str | None:
    """The hub model that an earlier run made this one from, by that run's card."""
    found = (_BASE_MODEL.search(card.read_text(encoding="utf-8", errors="replace")) for card in written_cards(folder))
    return next((match[1] for match in found if match), None)


def _what_it_is(settings: Settings, lineage: Lineage, ancestor: str | None) -> str:
    is_adapter, base = settings.model.lora, _code(lineage.base)
    kind = ("A LoRA adapter for" if is_adapter else "A model made from") + " the local model" * lineage.is_local
    sentences = [f"{kind} {base}, trained by {TASKS[settings.task].method} with paddle-post."]
    if ancestor:
        sentences.append(f"{base} was made from {_code(ancestor)}.")
    if settings.teacher_name:
        sentences.append(f"Its teacher was {_code(public_name(settings.teacher_name))}.")
    if is_adapter and lineage.is_local:
        sentences.append(f"The adapter needs the weights of {base}; `paddle-post merge-lora` joins the two.")
    if lineage.first_adapter:
        sentences.append(f"Training began from the adapter {_code(lineage.first_adapter)}, which the result includes.")
    return " ".join(sentences)


def _which_weights(settings: Settings, result: Mapping[str, float], last_step: int, total_steps: int) -> str:
    sentences = [f"These are the weights after step {result['model_step']}."]
    if last_step < total_steps:
        sentences.append(f"Training stopped early, at step {last_step} of {total_steps}.")
    if "best_step" in result:
        metric = _code(settings.best_metric)
        sentences.append(f"Step {result['best_step']} had the best {metric} on the dev data.")
    if result["model_step"] < total_steps and "best_step" in result:
        sentences.append("That data had a say in the choice of weights, so the figures below flatter them.")
    return " ".join(sentences)


def _metadata(settings: Settings, lineage: Lineage, ancestor: str | None) -> dict[str, Any]:
    """The keys that the Hugging Face Hub reads."""
    model, sources = settings.model, train_sources(settings.data, settings.task)
    # The hub offers an adapter for use with its base_model, so an adapter must not name an ancestor there.
    base = (None if model.lora else ancestor) if lineage.is_local else lineage.base
    metadata = {
        "library_name": "peft" if model.lora else "transformers",
        "pipeline_tag": "text-classification" if TASKS[settings.task].reward_head else "text-generation",
        "base_model": base if base and is_on_hub(base) else None,
        "datasets": sorted({source.path for source in sources if is_on_hub(source.path)}),
        "tags": ["paddle-post", settings.task, *["lora"] * model.lora],
    }
    return {key: value for key, value in metadata.items() if value}


def _verdict(verdict: Verdict | None) -> list[str]:
    if verdict is None:
        return []
    evidence = "\n".join(f"- {_plain(text)}" for text in verdict.evidence)
    return ["## Verdict", *filter(None, (verdict.headline, evidence, verdict.remedy))]


def _data(settings: Settings, report: Mapping[str, Any]) -> list[str]:
    sources = ", ".join(_code(public_name(source.path)) for source in train_sources(settings.data, settings.task))
    rows = [
        [
            _code(split),
            *(f"{count:,}" for count in (counts["rows_read"], counts["rows_used"], sum(counts["dropped"].values()))),
        ]
        for split, counts in report.items()
    ]
    return ["## Data", f"Trained on {sources}.", markdown_table([["Split", "Rows read", "Used", "Left out"], *rows])]


def _results(lines: Sequence[Mapping[str, Any]], step: int) -> list[str]:
    def evaluation(at: int) -> dict[str, float]:
        return {
            key: value for line in lines if line["step"] == at for key, value in line.items() if key.startswith("eval_")
        }

    before, after = evaluation(0), evaluation(step)
    if not after:
        return ["## Results", "The model was not evaluated on held-out data."]
    columns = {"Before training": before, f"Step {step}": after} if before else {f"Step {step}": after}
    rows = [[_code(key), *(_number(column.get(key)) for column in columns.values())] for key in after]
    return ["## Results", "On the dev data.", markdown_table([["Metric", *columns], *rows])]


def _settings(settings: Settings) -> list[str]:
    values = settings.as_dict()
    defaults = {name: key.default for name, key in KEYS[settings.task].items()}
    optional = [*_SHOWN_WHEN_SET.split(), *TASKS[settings.task].loss_keys]
    names = [*_ALWAYS_SHOWN.split(), *(name for name in optional if values.get(name) != defaults.get(name))]
    shown = {name: values[name] for name in names if name in values and not name.endswith("path")}
    if functions := shown.get("reward_funcs"):
        shown["reward_funcs"] = list(map(public_name, functions))
    if function := shown.get("rollout_func"):
        shown["rollout_func"] = public_name(function)
    rows = [[_code(name), _code(json.dumps(value, ensure_ascii=False))] for name, value in shown.items()]
    return [
        "## Settings",
        markdown_table([["Key", "Value"], *rows]),
        "The run's `args.json` has them all, and repeats it.",
    ]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _code(text: str) -> str:
    """Formats text as inline code, so that any markup in it stays text."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _plain(text: str) -> str:
    """Markup in a dev set's name stays text."""
    return re.sub(r"[\\`*<\[&]", r"\\\g<0>", " ".join(text.split()))
