"""The models that a run starts from: what training adds to a model once `weights.loading` has described it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.common import hub
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.common.named_model import BaseModel, NamedModel
from paddle_post.common.ranks import Ranks
from paddle_post.common.threads import in_daemon_thread
from paddle_post.data import ChatTokenizer, Datasets
from paddle_post.data.datasets import named_policy
from paddle_post.data.tokens.token_edits import edit_tokens
from paddle_post.data.tokens.tokenizer_files import TokenizerFiles
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.description import stored_description
from paddle_post.models.families import parse_spec
from paddle_post.models.placement import Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.training.start.lora_choice import able_to_stop, choose_lora, may_unfreeze_head
from paddle_post.weights.adapter import read_adapter
from paddle_post.weights.loading.describe import Model, describe_folder, describe_model
from paddle_post.weights.loading.find import ModelFiles, find_model
from paddle_post.weights.reward_model import PadToken, choose_pad_token
from paddle_post.weights.starting_weights import fresh_adapter, fresh_reward_head, random_weights, with_vocabulary
from paddle_post.weights.tensor_files import shape_faults

_KEY, _REFERENCE_KEY, TEACHER_KEY = "model_name_or_path", "ref_model_name_or_path", "teacher_model_name_or_path"
_ROUTER_KEYS = ("router_aux_loss_coef", "freeze_router")
RANDOM = "random"  # stands for the digest of weights that are drawn only for timing


@dataclass(frozen=True, kw_only=True)
class InitialModel(Model):
    """A model at step 0, with any rows for added tokens, new reward head and new adapter."""

    wait_for_digest: Callable[[], str]  # the files are hashed in the background; all ranks make the first call together
    new_head: bool  # the reward head is drawn from the seed
    # The remaining fields are saved with a policy.
    base: BaseModel = BaseModel()  # noqa: RUF009  # the base that a saved adapter records
    pad_token: PadToken | None = None  # a reward model's
    generation_config: dict[str, Any] = field(default_factory=dict)
    processor_files: dict[str, bytes] = field(default_factory=dict)  # the settings of any vision tower

    @property
    def digest(self) -> str:
        """Of everything that determines its scores at step 0."""
        return self.wait_for_digest()

    def final_dtype(self, save_dtype: str | None, computed_in: str) -> str:
        """Returns the final model's type, which by default is the one it trained in. Adapters train in float32."""
        if save_dtype == "auto":
            return self.published_dtype
        return save_dtype or ("float32" if self.lora else computed_in)

    @property
    def starts_as_its_base(self) -> bool:
        """A new adapter changes nothing at first, so the model without it is the starting model."""
        return self.lora is not None and not self.lora.trained and self.adapter is None

    def end_ids(self, tokenizer: ChatTokenizer) -> list[int]:
        """Every token that ends a reply of the trained model."""
        return list(dict.fromkeys([*self.configured_end_ids(self.generation_config), *tokenizer.stop_token_ids]))

    def trained_tensors(self, checkpoint: Path) -> Tensors:
        if self.lora is None:
            return describe_folder(checkpoint).tensors
        tensors = read_adapter(checkpoint, self.spec).tensors
        if faults := shape_faults(tensors, self.lora.tensor_shapes(self.spec)):
            raise InputError(f"The adapter in {checkpoint} is not this run's: {faults}. Restore the LoRA settings.")
        return tensors

    def check_checkpoint(self, folder: Path) -> None:
        """Refuse a checkpoint that holds other tensors than this run trains."""
        where = f"resume_from_checkpoint: {folder}"
        if bool(hub.adapter_config_path(folder)) != bool(self.lora):
            raise InputError(
                f"{where} was trained {'without' if self.lora else 'with'} LoRA. "
                "Set lora as it was then, or give the checkpoint as model_name_or_path."
            )
        if self.lora:
            adapter = read_adapter(folder, parse_spec(self.raw_config, _KEY))
            if replace(adapter.lora, dropout=self.lora.dropout) != self.lora:
                raise InputError(
                    f"{where} has an adapter with {adapter.lora}, and this run one with {self.lora}. "
                    "Restore the LoRA settings, or give the checkpoint as lora_path."
                )
        if (adapter if self.lora else describe_folder(folder)).spec != self.spec:
            raise InputError(f"{where} is another kind of model than model_name_or_path.")


def describe_policy(settings: Settings, datasets: Datasets, ranks: Ranks) -> InitialModel:
    files, tokenizer = ranks.each(lambda: find_model(named_policy(settings.model))), datasets.tokenizer
    algorithm = settings.model.weight_quantize_algo
    model = describe_named(files, _KEY, tokenizer.added_token_ids, algorithm, settings, datasets, ranks)
    model = replace(
        model,
        base=files.base_to_record,
        pad_token=choose_pad_token(tokenizer, model.spec.vocab_size) if model.spec.reward_head else None,
        generation_config=ranks.each(files.generation_config),
        processor_files=ranks.each(files.processor_files),
    )
    if settings.model.lora:
        return _with_lora(model, settings, tokenizer, ranks)
    if model.adapter:
        logger.info(
            "The adapter %s is merged into its base, and all weights train, as lora is false.", files.adapter_folder
        )
    return replace(model, quantization=None)  # the rounded weights train in full precision


def describe_reference(settings: Settings, datasets: Datasets, ranks: Ranks) -> InitialModel:
    """The model of ref_model_name_or_path, quantized as the policy is asked to be."""
    files = ranks.each(lambda: find_model(NamedModel(getattr(settings.model, _REFERENCE_KEY), _REFERENCE_KEY)))
    added = ranks.each(lambda: _check_vocabulary(files, settings, datasets))
    return describe_named(files, _REFERENCE_KEY, added, settings.model.weight_quantize_algo, settings, datasets, ranks)


def policy_spec(settings: Settings) -> ModelSpec:
    """Returns the policy's spec, after the checks that need neither the data nor the base's weights."""
    _, stored_spec, adapter = find_model(named_policy(settings.model)).read_configs()
    spec = _for_task(stored_spec, settings, _KEY)
    if settings.model.lora:
        if adapter:
            adapter.refuse_variants("trained further", "give the merged model as model_name_or_path")
        choose_lora(settings.model, spec, None, new_tokens=False)
    for key in _ROUTER_KEYS:
        if getattr(settings.training, key) and not spec.routed:
            raise InputError(f"{key} is set, and {_KEY} has no experts. Remove it.")
    return spec


def input_folders(settings: Settings) -> list[Path]:
    """Every model and adapter that the run reads."""
    others = {key: getattr(settings.model, key, None) for key in (_REFERENCE_KEY, TEACHER_KEY)}
    models = [named_policy(settings.model), *(NamedModel(name, key) for key, name in others.items() if name)]
    return [folder for model in models for folder in find_model(model).folders]


def describe_named(
    files: ModelFiles,
    key: str,
    added_ids: list[int],
    algorithm: str | None,
    settings: Settings,
    datasets: Datasets,
    ranks: Ranks,
) -> InitialModel:
    """The model that the setting `key` names, with the head that the task needs and rows for the added tokens."""
    options, seed = settings.model, settings.training.seed
    raw, stored_spec, adapter = ranks.each(files.read_configs)
    spec = _with_added_rows(_for_task(stored_spec, settings, key), added_ids, datasets, key)
    new_head = spec.reward_head and not stored_spec.reward_head
    if spec.vocab_size > stored_spec.vocab_size and key == _KEY:
        sizes = (stored_spec.vocab_size, spec.vocab_size)
        logger.info("The embedding grows from %d to %d rows for the added tokens.", *sizes)
    if settings.data.autotuner_benchmark:
        model = Model(raw, spec, random_weights(spec, seed), adapter=adapter)
        model = model.quantized(files.algorithm(algorithm))
        return InitialModel(**vars(model), wait_for_digest=lambda: RANDOM, new_head=new_head)

    model = ranks.each(lambda: describe_model(files, algorithm, verify=ranks.leads))
    if key != _KEY:
        model = model.frozen()
    elif not options.lora:
        model = model.merged()
    tensors = with_vocabulary(model.tensors, spec.vocab_size)
    if new_head:
        tensors = {name: tensor for name, tensor in tensors.items() if name != HEAD} | fresh_reward_head(spec, seed)
    # Only the weights tell whether a head that the config calls tied really is.
    model = replace(model, spec=replace(spec, tied=spec.tied and model.spec.tied), tensors=tensors)
    digest_of = partial(_digest, model, seed if new_head else None, settings.cache_dir)
    hashing = in_daemon_thread(digest_of if ranks.leads else lambda: "")
    return InitialModel(**vars(model), wait_for_digest=cache(lambda: ranks.leader(hashing.result)), new_head=new_head)


def _with_lora(model: InitialModel, settings: Settings, tokenizer: ChatTokenizer, ranks: Ranks) -> InitialModel:
    """Continue the stored adapter, or else add a new one."""
    stored = model.adapter
    lora = choose_lora(settings.model, model.spec, stored.lora if stored else None, bool(tokenizer.added_token_ids))
    logger.info("Training %s adapter with %s.", f"{stored.config_path.parent}, an" if stored else "a new", lora)
    if settings.model.rename_tokens and EMBEDDING not in lora.trained:
        logger.warning(
            "The embedding is frozen, so renamed tokens keep the rows that they had. Unless the model knows them "
            "already, put embed_tokens and lm_head in lora_modules_to_save."
        )
    tensors = {**fresh_adapter(lora, model.spec, settings.training.seed), **model.tensors}
    if settings.training.do_train and not settings.data.autotuner_benchmark:
        check = partial(able_to_stop, lora, model.spec, tensors, tokenizer, model.end_ids(tokenizer))
        lora = ranks.leader(lambda: check(not stored and may_unfreeze_head(settings)))
    return replace(model, lora=lora, tensors=tensors)


def _for_task(spec: ModelSpec, settings: Settings, key: str) -> ModelSpec:
    if settings.task_row.reward_head:
        return spec.with_reward_head()
    if spec.reward_head:
        raise InputError(
            f"{key} is a reward model, which has no head for tokens. "
            f"Give a language model for {settings.task}, or run rm."
        )
    return spec


def _with_added_rows(spec: ModelSpec, added_ids: list[int], datasets: Datasets, key: str) -> ModelSpec:
    size = max(spec.vocab_size, max(added_ids, default=0) + 1)
    for data in filter(None, (datasets.train, *datasets.dev.values())):
        if data.max_token_id >= size:
            raise InputError(
                f"The data has token id {data.max_token_id}, but the embedding of {key} has {size} rows. "
                "Use the tokenizer that belongs to the model, and add_tokens for new tokens."
            )
    return replace(spec, vocab_size=size)


def _check_vocabulary(reference: ModelFiles, settings: Settings, datasets: Datasets) -> list[int]:
    """The reference reads the policy's token ids. Returns the ids that the settings add to its vocabulary."""

    def vocabulary(folder: Path) -> tuple[dict[str, int], list[int]]:
        files = TokenizerFiles(folder)
        added = edit_tokens(files, settings.model)
        return files.backend().get_vocab(), added

    folder, options = reference.tokenizer_folder, settings.model
    if folder is None:
        logger.warning("%s has no tokenizer, so its ids are taken to be the policy's.", _REFERENCE_KEY)
        return datasets.tokenizer.added_token_ids
    theirs, added = vocabulary(folder)
    replacement = options.tokenizer_name_or_path and hub.model_folder(options.tokenizer_name_or_path, "tokenizer")
    policy_folders = (replacement, find_model(named_policy(options)).tokenizer_folder)
    if all(theirs != vocabulary(ours)[0] for ours in policy_folders if ours):
        raise InputError(
            f"{_REFERENCE_KEY}: the tokenizer in {folder} has another vocabulary than the policy's, so the two "
            "models would read different texts. Give a reference with the same tokenizer."
        )
    return added


def _digest(model: Model, head_seed: int | None, cache_dir: Path) -> str:
    """Stored runs hold this digest, so the parts and their order must not change."""
    parts = [stored_description(model.spec), model.file_digests(cache_dir, with_configs=False)]
    if adapter := model.adapter:  # only the scaling is taken from its config, so that its base may move
        parts.append(adapter.scalings if adapter.variants else adapter.lora.scaling)
    if head_seed is not None:
        parts.append(head_seed)
    if model.lora:  # under mixed precision, an adapter rounds differently from its merged weights
        parts.append("unmerged")
    if model.quantization:
        parts.append(model.quantization.algorithm)
    return value_digest(parts)
