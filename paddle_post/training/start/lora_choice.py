"""Decides what trains, from the LoRA settings and any adapter that the run continues."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from paddle_post.arguments import ModelArgument, Settings
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.common.hub import PEFT_CONFIG
from paddle_post.common.log import logger
from paddle_post.data import ChatTokenizer
from paddle_post.models.block_specs import EMBEDDING, HEAD, SCORE, VOCABULARY_TABLES, LinearSpec
from paddle_post.models.lora import Lora, can_train_whole
from paddle_post.models.placement import Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.checkpoint_format import checkpoints
from paddle_post.weights.comparing import rows_near
from paddle_post.weights.paddlenlp.layout import paddlenlp_modules
from paddle_post.weights.tensor_names import module_name

# Rows this close, relative to a typical row's norm, count as equal. In SmolLM2-135M-Instruct, unused rows are 0.001
# apart, and the end token's row is 0.14 away.
_SAME_ROW = 0.05


def choose_lora(options: ModelArgument, spec: ModelSpec, continued: Lora | None, new_tokens: bool) -> Lora:
    """With `new_tokens`, the embedding and the head train too, or the new rows would never be learnt."""
    asked = _asked(options, spec)
    lora = replace(continued, dropout=asked.dropout) if continued else asked
    if continued:
        _refuse_conflicts(options, asked, continued)
    trained = lora.trained | asked.trained | {SCORE, *(VOCABULARY_TABLES if new_tokens else ())}
    return replace(lora, trained=trained.intersection(spec.tensor_shapes()))


def able_to_stop(
    lora: Lora, spec: ModelSpec, tensors: Tensors, tokenizer: ChatTokenizer, end_ids: Sequence[int], may_unfreeze: bool
) -> Lora:
    """Unfreezes the head, or warns, if the end token's row equals other rows.

    Tokens with equal rows get equal logits whatever an adapter does to the layers below, so the model could not learn
    to stop.
    """
    head = EMBEDDING if spec.tied else HEAD
    if spec.reward_head or head in lora.trained or not tokenizer.has_end_token:
        return lora
    if (end := tokenizer.stop_token_ids[0]) >= spec.vocab_size:
        return lora
    if not (twins := [row for row in rows_near(tensors[head], end, _SAME_ROW) if row not in end_ids]):
        return lora
    fault = (
        f"its row for the end token {tokenizer.turn_end.text.strip()} is all but equal to {len(twins)} other rows, "
        f"such as id {twins[0]}'s, as where a base model never saw the token"
    )
    if may_unfreeze:
        logger.info(
            "The head trains too, so that the model can learn to stop: %s. To keep it frozen, which needs less "
            "memory, set lora_modules_to_save to other modules, such as %s.",
            fault,
            spec.final_norm.name.split(".")[1],
        )
        return replace(lora, trained=lora.trained | {head})
    logger.warning(
        "The head is frozen, and %s. The model cannot learn to stop. Put embed_tokens and lm_head in "
        "lora_modules_to_save, or use a chat_template that ends replies with a token that the model knows.",
        fault,
    )
    return lora


def may_unfreeze_head(settings: Settings) -> bool:
    """Only SFT teaches a base model to stop. A run that has saved an adapter with a frozen head keeps it frozen."""
    if settings.task != "sft" or settings.model.lora_modules_to_save:
        return False
    output, named = settings.output_dir, settings.training.resume_from_checkpoint
    folders = [Path(named).expanduser()] if isinstance(named, str) else [output, *checkpoints(output).values()]
    for folder in folders:
        with suppress(InputError):  # it has no adapter, or a damaged one, which a resume reports
            return bool(read_json_object(folder / PEFT_CONFIG).get("modules_to_save"))
    return True


def _asked(options: ModelArgument, spec: ModelSpec) -> Lora:
    if options.lora_rank > spec.width:
        raise InputError(f"lora_rank is {options.lora_rank}, above the model's width. Use at most {spec.width}.")
    adaptable = spec.adaptable()
    whole = {name.removesuffix(".weight"): name for name in spec.tensor_shapes() if can_train_whole(name)}
    if spec.tied:
        whole[HEAD.removesuffix(".weight")] = EMBEDDING
    targets = [".*" if target == "all-linear" else target for target in options.lora_target_modules or ()]
    modules = _matching(
        "lora_target_modules", targets, {name: _names(name, spec, linear) for name, linear in adaptable.items()}
    )
    if options.lora_dropout and any(adaptable[module].experts for module in modules):
        raise InputError("lora_dropout is set, and peft loads no adapter of experts that has dropout. Remove it.")
    saved = _matching(
        "lora_modules_to_save", options.lora_modules_to_save or [], {name: _names(name, spec) for name in whole}
    )
    return Lora(
        rank=options.lora_rank,
        alpha=options.resolved_lora_alpha,
        dropout=options.lora_dropout,
        rank_stabilized=options.rslora or options.rslora_plus,
        modules=modules or frozenset(name for name, linear in adaptable.items() if not linear.experts),
        trained=frozenset(whole[module] for module in saved),
    )


def _names(module: str, spec: ModelSpec, linear: LinearSpec | None = None) -> tuple[str, ...]:
    """Returns every name that selects the module.

    A layer's experts can also be selected by their projections' names.
    """
    names = (module, module_name(f"{module}.", spec)[:-1], *paddlenlp_modules(module, spec))
    if linear is None or not linear.experts:
        return names
    return (
        *names,
        module.rpartition(".")[0],
        *(name for name, _ in linear.modules[: len(linear.modules) // linear.experts]),
    )


def _matching(key: str, patterns: Sequence[str], names: Mapping[str, Sequence[str]]) -> frozenset[str]:
    """A pattern is the end of a module's name, as in peft, or a regular expression for all of it, as in PaddleNLP."""
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            expression = re.compile(pattern)
        except re.error as error:
            raise InputError(f"{key}: {pattern!r} is not a module name or regular expression ({error}).") from None
        found = {
            module
            for module, aliases in names.items()
            if any(name.endswith(f".{pattern}") or expression.fullmatch(name) for name in aliases)
        }
        if not found:
            short = dict.fromkeys(module.rpartition(".")[2] for module in names)
            raise InputError(
                f"{key}: {pattern!r} matches none of {', '.join(short)}. Projections go in lora_target_modules; "
                "the embedding, the head and the norms in lora_modules_to_save."
            )
        chosen |= found
    return frozenset(chosen)


def _refuse_conflicts(options: ModelArgument, asked: Lora, continued: Lora) -> None:
    """Refuses settings that contradict the continued adapter. A setting at its default is not a request."""
    same_scale = (asked.alpha, asked.rank_stabilized) == (continued.alpha, continued.rank_stabilized)
    agrees: Mapping[str, bool] = {
        "lora_rank": asked.rank == continued.rank,
        "lora_alpha": asked.alpha == continued.alpha,
        "rslora": continued.rank_stabilized,
        "rslora_plus": same_scale,
        "lora_target_modules": asked.modules == continued.modules,
    }
    for key, same in agrees.items():
        if not same and getattr(options, key) != getattr(ModelArgument(), key):
            raise InputError(
                f"{key} is {getattr(options, key)}, but the run continues an adapter with {continued}. "
                f"Remove {key}, or merge that adapter with `paddle-post merge-lora` and start a new one."
            )
