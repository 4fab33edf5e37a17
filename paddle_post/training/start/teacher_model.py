"""Describes the teacher of distillation, and checks that it can read its student's tokens and forests."""

from dataclasses import dataclass, replace

from paddle_post.arguments import Settings
from paddle_post.arguments.distillation_options import TeacherOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.named_model import NamedModel
from paddle_post.common.ranks import Ranks
from paddle_post.data import ChatTokenizer, Datasets
from paddle_post.data.tokens.tokenizer_files import TokenizerFiles
from paddle_post.models.spec import ModelSpec
from paddle_post.training.start.initial_model import TEACHER_KEY, InitialModel, describe_named
from paddle_post.weights.loading.find import ModelFiles, find_model
from paddle_post.weights.starting_weights import with_vocabulary


@dataclass(frozen=True, kw_only=True)
class TeacherModel(InitialModel):
    """It is given as many rows as its student, so that tensor ranks hold the same tokens of both heads."""

    shared_vocabulary: int  # the rows that both models were published with; the distributions are over these


def find_teacher(settings: Settings, tokenizer: ChatTokenizer) -> ModelFiles | None:
    """Refuses a teacher with another tokenizer, before any weights are downloaded or read."""
    if not settings.teacher_name:
        return None
    files = find_model(NamedModel(settings.teacher_name, TEACHER_KEY))
    ours = tokenizer.vocabulary.ids_by_token()
    if files.tokenizer_folder is None:
        if (rows := files.read_configs()[1].vocab_size) <= max(ours.values()):
            raise InputError(
                f"{TEACHER_KEY} has no tokenizer, and only {rows} rows for the student's {len(ours)} tokens. Give a "
                "teacher with the student's tokenizer."
            )
        logger.warning("%s has no tokenizer, so its ids are taken to be the student's.", TEACHER_KEY)
    elif difference := _difference(ours, TokenizerFiles(files.tokenizer_folder).backend().get_vocab()):
        edits = [key for key in ("add_tokens", "add_special_tokens", "rename_tokens") if getattr(settings.model, key)]
        raise InputError(
            f"{TEACHER_KEY}: the tokenizer in {files.tokenizer_folder} is not the student's: {difference}. "
            "Distillation compares the two models token by token, so give a teacher with the same tokenizer"
            f"{f', or remove {edits[0]}' if edits else ''}. To learn from this one, write its replies with "
            "`paddle-post sample` and train on them with sft."
        )
    return files


def describe_teacher(
    files: ModelFiles, student: ModelSpec, settings: Settings, datasets: Datasets, ranks: Ranks
) -> TeacherModel:
    assert isinstance(settings.model, TeacherOptions)
    model = describe_named(files, TEACHER_KEY, [], settings.model.teacher_quantize_algo, settings, datasets, ranks)
    _check_long_factors(student, model.spec, settings.data.max_seq_len)
    shared = min(student.vocab_size, model.spec.vocab_size)
    if model.spec.vocab_size != student.vocab_size:
        sizes = (model.spec.vocab_size, student.vocab_size, shared)
        logger.info("The teacher's head has %d rows and the student's %d. They are compared on the first %d.", *sizes)
    spec, tensors = (
        replace(model.spec, vocab_size=student.vocab_size),
        with_vocabulary(model.tensors, student.vocab_size),
    )
    return TeacherModel(**vars(replace(model, spec=spec, tensors=tensors)), shared_vocabulary=shared)


def _difference(student: dict[str, int], teacher: dict[str, int]) -> str | None:
    """Describes the first id at which two vocabularies differ."""
    if not (differing := student.items() ^ teacher.items()):
        return None
    first = min(token_id for _, token_id in differing)
    ours, theirs = (
        next((repr(token) for token, token_id in each.items() if token_id == first), "unused")
        for each in (student, teacher)
    )
    return f"id {first} is {ours} for the student and {theirs} for the teacher"


def _check_long_factors(student: ModelSpec, teacher: ModelSpec, max_seq_len: int) -> None:
    """A forest keeps long sequences apart from short ones for one model's rope, and both models read one forest."""
    lengths = {spec.long_from if (spec.long_from or 0) <= max_seq_len else None for spec in (student, teacher)}
    if len(lengths) > 1:
        raise InputError(
            f"The student and the teacher switch to rope's long factors at different lengths. Set max_seq_len below "
            f"{min(filter(None, lengths))}."
        )
