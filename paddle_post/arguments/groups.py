"""The three groups of settings. Each field's help is its entry in `--help`."""

# ruff: noqa: RUF009  # `setting` returns a dataclass field, not a shared default

from dataclasses import dataclass, field
from typing import Any, Literal

Strategy = Literal["no", "steps", "epoch"]
RSLORA_PLUS = 4  # the alpha of rsLoRA+, and its factor on the learning rate of B
SECRET = "hub_token"  # its value is never shown or stored
TRACKERS = ("visualdl", "tensorboard", "wandb")


def setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def side_setting(default: Any, help: str) -> Any:
    """A task-specific setting that does not affect what is learnt, and so is not part of a run's identity."""
    return field(default=default, metadata={"help": help, "is_side": True})


def source_setting(default: Any, help: str) -> Any:
    """A setting that each source of a mixture can override."""
    return field(default=default, metadata={"help": help, "per_source": True})


def secret_setting(help: str) -> Any:
    return field(default=None, repr=False, metadata={"help": help})


class RecordsGivenKeys:
    """Tells a field that the program set from one that was left at the same value by default."""

    __slots__ = ("given_keys",)  # so that it is not among the fields in `vars()`
    given_keys: frozenset[str]

    def __new__(cls, *_: Any, **given: Any) -> Any:
        arguments = super().__new__(cls)
        arguments.given_keys = frozenset(given)
        return arguments

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # the first assignment is the constructor's
            self.given_keys |= {name}
        super().__setattr__(name, value)


@dataclass(kw_only=True)
class ModelArgument(RecordsGivenKeys):
    model_name_or_path: str = setting("", "A Hugging Face model folder or hub name. Required.")
    model_revision: str | None = setting(None, "The hub model's branch, tag or commit. A run resolves it once.")
    tokenizer_name_or_path: str | None = setting(None, "Take the tokenizer and chat template from here instead.")
    chat_template: str | None = setting(
        None, "chatml, llama3, vicuna, alpaca, plain, a Jinja file, or Jinja text. Default: the model's template."
    )
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Template variables, such as enable_thinking.")
    system_prompt: str | None = setting(
        None, "The system turn of every conversation that has none. The saved model keeps it as its default."
    )
    rename_tokens: dict[str, str] | None = setting(None, "Reserved tokens and their new texts. The ids stay.")
    add_tokens: list[str] | None = setting(None, "Texts that become one token each, in messages too.")
    add_special_tokens: list[str] | None = setting(None, "New tokens that only the template may write.")
    eos_token: str | None = setting(None, "Make this token of the vocabulary the tokenizer's end token.")
    fp32_embeddings_and_head: bool = setting(False, "Under mixed precision, keep these two in fp32.")
    use_flash_attention: bool = setting(
        False, "Use the tiled attention kernel. It is turned on unless you set this key or the next to false."
    )
    use_attn_mask_start_row_indices: bool = setting(
        False, "Keep the mask as one number per token, not a square matrix. It is turned on in the same way."
    )
    recompute_granularity: Literal["full", "full_attn", "core_attn"] = setting(
        "full", "What `recompute` runs again: each layer, its attention block, or the attention op alone."
    )
    virtual_pp_degree: int = setting(1, "Interleaved pipeline stages on each rank.")
    sequence_parallel: bool = setting(False, "Split activations by token across the tensor-parallel ranks.")

    lora: bool = setting(False, "Train a low-rank adapter, and freeze the model's weights.")
    lora_rank: int = setting(8, "The rank of the adapter.")
    lora_alpha: float | None = setting(None, "The adapter is scaled by this over the rank. Default: twice the rank.")
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = setting(None, "The projections to adapt. Default: all but `experts`.")
    rslora: bool = setting(False, "Scale the adapter by alpha over the square root of the rank.")
    rslora_plus: bool = setting(False, "rslora with lora_alpha 4 and lora_plus_scale 4.")
    lora_plus_scale: float = setting(1.0, "LoRA+: how many times the learning rate the B matrices get.")
    lora_modules_to_save: list[str] | None = setting(None, "Modules trained whole, beside the adapter.")
    lora_path: str | None = setting(None, "Continue training this adapter, in peft's or PaddleNLP's format.")
    weight_quantize_algo: Literal["nf4", "weight_only_int8", "unquantized"] | None = setting(
        None, "QLoRA: hold the frozen projections in 4 or 8 bits. Default: as the adapter or checkpoint was made."
    )

    @property
    def resolved_lora_alpha(self) -> float:
        return self.lora_alpha or (RSLORA_PLUS if self.rslora_plus else 2 * self.lora_rank)

    @property
    def lora_b_factor(self) -> float:
        return RSLORA_PLUS if self.rslora_plus else self.lora_plus_scale


@dataclass(kw_only=True)
class DataArgument:
    train_dataset_path: str = setting("./data/train.jsonl", "A file, folder, glob, hub data set or prepared store.")
    dev_dataset_path: str = setting("./data/dev.jsonl", "The held-out data, read only when evaluation is on.")
    dataset_name_or_path: str | None = setting(None, "A folder or hub data set with a train part and a dev part.")
    train_datasets: list[dict[str, Any]] | None = setting(
        None, "A mixture: sources with a `path`, and any of `name`, `weight` and the keys that a source can override."
    )
    mix_strategy: Literal["concat", "random", "interleave_under", "interleave_over"] | None = setting(
        None,
        "An epoch: every example once, num_samples_each_epoch draws, or draws until a source or every source is used "
        "up. Default: as many draws as there are examples.",
    )
    num_samples_each_epoch: int | None = setting(None, "Examples drawn per epoch, when mix_strategy is random.")
    dev_datasets: list[dict[str, Any]] | None = setting(None, "Several dev sets, written like train_datasets.")
    dev_fraction: float = setting(0.0, "Hold out this share of the training prompts as a dev set, or this many.")
    dev_group_by: str | None = source_setting(
        None, "Rows that share this column's value stay on one side of dev_fraction. Default: the first question."
    )

    dataset_format: str = source_setting("auto", "The layout of the rows.")
    dataset_encoding: str | None = source_setting(None, "The encoding of text files that are not UTF-8, such as gbk.")
    dataset_quoting: bool | None = source_setting(
        None, "Whether double quotes enclose a table's cells. Default: true; in a TSV file, as its cells suggest."
    )
    dataset_subset: str | None = source_setting(None, "The subset (configuration) of a hub data set.")
    dataset_sheet: str | None = source_setting(None, "The sheet of a workbook. Default: the one with known columns.")
    dataset_split: str | None = source_setting(None, "The split to train on, or several joined by +. Default: train.")
    dev_dataset_split: str | None = setting(None, "The split to evaluate on. Default: dev, validation or test.")
    dataset_revision: str | None = source_setting(None, "The branch, tag or commit of a hub data set.")
    row_filter: dict[str, list[str]] | None = source_setting(
        None, "Columns and the values to keep. A value may be a comparison, such as `>=4` or `!=`."
    )
    languages: list[str] | None = source_setting(None, "Keep only Open-Assistant messages in these languages.")
    max_rows: int | float | None = source_setting(
        None, "Train on a fixed random sample of this many rows of each source. Below 1, it is a share of the rows."
    )
    replacements: list[list[str]] | None = source_setting(None, "Literal texts and what replaces them, in order.")
    drop_unclosed_thinking: bool = source_setting(False, "Drop rows whose reply opens a thinking block and stops.")

    field_human: str | None = source_setting(None, "The field with the prompt. Dots lead into nested fields.")
    field_model: str | None = source_setting(None, "The field with the reply.")
    field_input: str | None = source_setting(None, "A field whose text follows field_human's, after a blank line.")
    field_history: str | None = source_setting(None, "The field with the turns before the prompt.")
    field_system: str | None = source_setting(None, "The field with the system message.")
    field_reasoning: str | None = source_setting(None, "The field with the reasoning before the last reply.")
    field_tools: str | None = source_setting(None, "The field with the tool schemas.")
    field_text: str | None = source_setting(None, "The field with plain text, trained on without a template.")
    field_messages: str | None = source_setting(None, "The field with the list of messages.")
    field_role: str | None = source_setting(None, "The key of a message's role.")
    field_content: str | None = source_setting(None, "The key of the text in a message, or in one of field_replies.")
    role_names: dict[str, str] | None = source_setting(
        None, "Maps each role name in the data to system, user, assistant or tool."
    )
    ignored_roles: list[str] | None = source_setting(
        None, "Roles, such as internal notes, whose messages are left out."
    )
    prompt_turns: Literal["calls", "last", "all"] | None = source_setting(
        None,
        "The assistant turns that a model is asked for. Default: calls, which is the last and each that calls a tool.",
    )
    field_chosen: str | None = source_setting(None, "The field with the better reply.")
    field_rejected: str | None = source_setting(None, "The field with the worse reply.")
    field_replies: list[str] | None = source_setting(None, "The field with a list of replies, or one field per reply.")
    field_score: str | None = source_setting(None, "The replies' scores; the highest wins.")
    field_rank: str | None = source_setting(None, "The replies' ranks; the lowest wins.")
    field_label: str | None = source_setting(None, "The field that says whether a single reply is desirable.")
    field_winner: str | None = source_setting(None, "The field that says which of two replies won.")
    winner_names: dict[str, str] | None = source_setting(None, "Maps field_winner's values to first, second or tie.")
    ignored_fields: list[str] | None = source_setting(None, "Fields of rows and of messages to leave out on purpose.")
    kept_fields: list[str] | None = source_setting(None, "Make the examples from these fields of a row alone.")

    max_seq_len: int = setting(4096, "Most tokens in an example (its prompt once, plus its replies) and in a pack.")
    max_conversation_len: int | None = setting(
        None, "Most tokens in a prompt with one of its replies. `long_samples: truncate` keeps the start of the two."
    )
    max_prompt_len: int = setting(
        2048, "The length that `long_samples: truncate` cuts a prompt to. In tasks that sample, the longest prompt."
    )
    long_samples: Literal["drop", "truncate", "error"] = setting("drop", "What to do with an example over max_seq_len.")
    skip_invalid: bool = source_setting(False, "Count and skip malformed rows instead of stopping.")
    shuffle: bool = setting(True, "Shuffle anew each epoch, from the seed. False keeps file order.")
    zero_padding: bool = setting(True, "Batch sizes count packs. With false they count examples.")
    greedy_intokens: bool = setting(True, "Choose packs by fit and shared tokens. False fills them in order.")
    buffer_size: int = setting(500, "Examples packed together when there is no global_batch_size.")
    cache_dir: str | None = setting(None, "Where prepared data and reference scores go. Default: the user's cache.")
    benchmark: bool = setting(False, "Print token rates and save no model.")
    autotuner_benchmark: bool = setting(False, "Train random weights for 5 steps, print token rates, save nothing.")


@dataclass(kw_only=True)
class TrainingArguments:
    output_dir: str = setting("./output", "Where the model, checkpoints and metrics go.")
    overwrite_output_dir: bool = setting(
        False, "Replace a different run in output_dir. An unfinished one is set aside."
    )
    do_train: bool = setting(True, "Train. False, with do_eval, only evaluates.")
    seed: int = setting(42, "Seeds the order of examples, a new adapter or reward head, and dropout.")
    deterministic: bool = setting(False, "Slower GPU kernels that repeat a run bit for bit, as a CPU's always do.")
    device: Literal["auto", "cpu", "gpu"] = setting("auto", "`auto` takes a GPU where Paddle has one.")

    global_batch_size: int | None = setting(
        None, "Examples per step over all ranks. If it is unset, steps count packs."
    )
    per_device_train_batch_size: int = setting(
        1, "Each rank trains on this times gradient_accumulation_steps packs per step."
    )
    gradient_accumulation_steps: int = setting(
        1, "Each rank trains on this times per_device_train_batch_size packs per step."
    )
    num_train_epochs: float = setting(1.0, "Passes over the data.")
    max_steps: int = setting(-1, "When positive, the number of steps, whatever num_train_epochs says.")

    learning_rate: float = setting(1e-6, "The peak learning rate.")
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "linear", "cosine"] = setting(
        "linear", "How the rate falls after warm-up."
    )
    min_lr: float = setting(0.0, "Where the linear and cosine schedules end.")
    layerwise_lr_decay_bound: float = setting(
        1.0, "The embedding's share of the rate. The share rises with depth, to 1 at the head."
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises from zero.")
    warmup_ratio: float = setting(0.0, "Warm-up as a share of all steps, when warmup_steps is 0.")
    optim: Literal["adamw", "adamw_8bit"] = setting("adamw", "`adamw_8bit` holds AdamW's moments in 2 bytes, not 8.")
    weight_decay: float = setting(0.0, "AdamW's decay. Norm weights and biases get none.")
    adam_beta1: float = setting(0.9, "Decay of AdamW's first moment.")
    adam_beta2: float = setting(0.999, "Decay of AdamW's second moment.")
    adam_epsilon: float = setting(1e-8, "Added to AdamW's denominator.")
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.")

    router_aux_loss_coef: float = setting(0.0, "The weight of the loss that evens out the experts' loads.")
    freeze_router: bool = setting(False, "Leave the routers of a mixture of experts as they are.")

    recompute: bool = setting(False, "Save memory by running part of the forward pass again.")
    bf16: bool = setting(False, "Mixed precision with bfloat16.")
    fp16: bool = setting(False, "Mixed precision with float16.")
    scale_loss: float = setting(32768.0, "Where fp16's dynamic loss scale starts.")
    emulate_precision: bool = setting(False, "Round as bf16 or fp16 would, on any CPU. For tests: it is slower.")
    offload_optim: bool = setting(False, "Keep the optimizer's moments in host memory, off the GPU.")

    do_eval: bool = setting(False, "Evaluate on the dev file when training ends.")
    evaluation_strategy: Strategy | None = setting(None, "When else to evaluate. Default: `steps` given eval_steps.")
    eval_steps: int | float | None = setting(
        None, "Steps between evaluations, or below 1 a share of all steps. Default: logging_steps."
    )
    eval_on_start: bool = setting(False, "Also evaluate before the first step, as step 0.")
    eval_replies: int | None = setting(
        None, "Dev prompts that each evaluation answers. Default: 16 where that is cheap, or 64 for reward_funcs."
    )
    eval_reply_length: int | None = setting(
        None, "Most tokens in such a reply. Default: 96, or max_completion_length where the task has it."
    )
    logging_steps: int | float = setting(1, "Steps that a line of metrics.jsonl covers, or below 1 a share of all.")
    logging_first_step: bool = setting(False, "Also log step 1.")
    disable_tqdm: bool = setting(False, "Show progress as plain lines on a terminal too.")
    report_to: list[str] | None = setting(None, "Also send metrics to visualdl, tensorboard, wandb, or all installed.")
    logging_dir: str | None = setting(None, "Where those trackers write. Default: runs/ in output_dir.")
    run_name: str | None = setting(None, "The run's name in Weights & Biases. Default: the name of output_dir.")
    wandb_log_replies: bool = setting(False, "Also send the dev prompts and their replies to Weights & Biases.")

    load_best_model_at_end: bool = setting(False, "The final model is the one that evaluated best, not the last.")
    metric_for_best_model: str | None = setting(None, "The evaluation metric that says what is best. Default: loss.")
    greater_is_better: bool | None = setting(
        None, "Whether a higher value of that metric is better. Default: true, except for a loss."
    )
    early_stopping_patience: int | None = setting(None, "Stop after this many evaluations in a row without progress.")
    early_stopping_threshold: float = setting(
        0.0, "An evaluation counts as progress if it beats the best value by more than this."
    )

    save_strategy: Strategy = setting("steps", "When to write checkpoints. Unless `no`, the last step gets one too.")
    save_dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = setting(
        None,
        "The type of the final model or adapter. `auto` takes the base model's. By default it is the type that the "
        "run computes in, and float32 for an adapter.",
    )
    save_steps: int | float = setting(500, "Steps between checkpoints, or below 1 a share of all steps.")
    save_total_limit: int | None = setting(None, "Keep only this many of the newest checkpoints.")
    save_minutes: float | None = setting(
        None, "Also keep a checkpoint when this long has passed since the last. Default: a temporary one after 30."
    )
    keep_checkpoint_steps: int | None = setting(None, "Save at multiples of this too, and never rotate those out.")
    resume_from_checkpoint: bool | str | None = setting(
        None, "A checkpoint, or true for the newest in output_dir. If it is unset, an interrupted run still resumes."
    )
    ignore_load_lr_and_optim: bool = setting(
        False, "Take only the weights from resume_from_checkpoint, and start a fresh schedule at step 1."
    )
    unified_checkpoint: bool = setting(True, "Write checkpoints that any parallel layout can resume.")
    unified_checkpoint_config: str = setting("", "Options of the unified checkpoint, separated by spaces.")

    push_to_hub: bool = setting(False, "Upload the final model and its card to the Hugging Face Hub.")
    hub_model_id: str | None = setting(
        None, "The repository, as OWNER/NAME. Default: output_dir's name, in your account."
    )
    hub_private_repo: bool | None = setting(
        None, "A new repository is private unless this is false. True also refuses an existing one that is public."
    )
    hub_token: str | None = secret_setting("A token that may write there. Default: HF_TOKEN, or `hf auth login`'s.")

    tensor_parallel_degree: int = setting(1, "Ranks that each layer's matrices are split across.")
    pipeline_parallel_degree: int = setting(1, "Ranks that the layers are split across.")
    context_parallel_degree: int = setting(1, "Ranks that a pack's tokens are split across.")
    expert_parallel_degree: int = setting(1, "Data and sharding ranks that the experts are split across.")
    sharding: str = setting("", "`stage1` shards optimizer state, `stage2` gradients too, `stage3` weights too.")
    sharding_parallel_degree: int = setting(-1, "Ranks to shard across. -1 takes the remaining ranks.")
    whole_gradient_layers: int = setting(
        0, "At `stage2`, layers that keep their whole gradient and send it once a step. `plan` says how many fit."
    )

    @property
    def moment_bytes(self) -> int:
        """What AdamW holds for each trained parameter."""
        return 2 if self.optim == "adamw_8bit" else 8
