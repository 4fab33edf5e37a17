"""Before a model loads on a GPU, compare each kernel that it will use with its reference, and avoid those that fail."""

from collections.abc import Iterable, Iterator
from functools import partial

from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.common.ranks import Ranks
from paddle_post.inference.replay_check import replay_error
from paddle_post.models.config import DecoderConfig
from paddle_post.models.paddle_kernels import flashmask_obstacles, paddle_checks
from paddle_post.ops import devices, parity
from paddle_post.ops.gpu import first_contact, flashmask, triton_device
from paddle_post.ops.gpu.first_contact import KernelCheck, Outcome
from paddle_post.parallel.layout import Layout

_FALLBACKS = {"flashmask": "the Triton kernel for attention", "graphs": "eager decoding steps"}


def check_kernels(config: DecoderConfig, layout: Layout, ranks: Ranks, samples: bool) -> None:
    """Each rank checks its GPU. All then avoid the same kernels, so that their collectives still match."""
    if not devices.uses_gpu_forms():
        return
    if obstacle := triton_device.obstacle():
        logger.warning("The job runs without our GPU kernels, and is much slower: %s.", obstacle)
    # What fails in one round decides what the next one has to check.
    for checks in (_paddles_kernels, _our_kernels, _graphs):
        pending = [check for check in checks(config, layout, samples) if check.kernel not in triton_device.failed]
        _check(ranks, pending)
    for obstacle in flashmask_obstacles(config):
        form = "the Triton kernel" if triton_device.usable("attention") else "Paddle's plain ops"
        logger.info("Attention runs on %s: %s.", form, obstacle)


def check_divergence(config: DecoderConfig, layout: Layout, ranks: Ranks, beta: float, is_stored: bool) -> None:
    """Checks the kernels that compare a student with its teacher, as `check_kernels` does a single model's."""
    if not triton_device.usable("divergence"):
        return
    from paddle_post.kernels.cases.divergence import DivergenceCase

    rows = -(-config.spec.vocab_size // layout.tensor)
    case = DivergenceCase(
        vocabulary=rows,
        beta=beta,
        is_stored=is_stored,
        cap=config.spec.logit_soft_cap,
        dtype=config.head_precision.name,
    )
    _check(ranks, [first_contact.of_case(case.checkable())])


def _check(ranks: Ranks, checks: list[KernelCheck]) -> None:
    found = ranks.each(partial(first_contact.run_once, checks))
    _apply(outcome for of_rank in ranks.gather(found) for outcome in of_rank)


def _apply(outcomes: Iterable[Outcome]) -> None:
    choices = []
    for outcome in outcomes:
        if outcome.fault and outcome.kernel not in triton_device.failed:
            triton_device.failed.add(outcome.kernel)
            logger.warning(
                'The GPU kernel "%s" %s, for %s. The job uses %s instead, which is slower. Please run `paddle-post '
                "doctor` and send us its file.",
                outcome.kernel,
                outcome.fault,
                outcome.shape,
                _FALLBACKS.get(outcome.kernel, "its reference form"),
            )
        elif isinstance(outcome.result, flashmask.Choice):
            choices.append(outcome.result)
    if "flashmask" in triton_device.failed:
        return
    oldest = {(each.dtype, each.head_dim): each for each in sorted(choices, key=lambda each: -each.version)}
    for choice in oldest.values():
        flashmask.use(choice)
        if choice.passed_over:
            logger.warning("%s. Version 2 runs instead, which is slower.", choice.passed_over)
        logger.info("Attention runs on %s.", choice)


def _paddles_kernels(config: DecoderConfig, layout: Layout, _samples: bool) -> Iterator[KernelCheck]:
    return paddle_checks(config, layout.tensor)


def _our_kernels(config: DecoderConfig, layout: Layout, samples: bool) -> Iterator[KernelCheck]:
    if not triton_device.obstacle():
        from paddle_post.models.kernel_cases import ModelCases

        yield from map(first_contact.of_case, ModelCases(config, layout.tensor, layout.expert, samples).all())


def _graphs(config: DecoderConfig, layout: Layout, samples: bool) -> Iterator[KernelCheck]:
    if samples and layout.tensor * layout.pipeline * layout.expert == 1 and triton_device.usable("decoding"):
        shape = f"a {config.spec.model_type} of width {config.spec.width} in {config.precision.name}"
        yield KernelCheck("graphs", shape, partial(_checked_replay, config))


def _checked_replay(config: DecoderConfig) -> float:
    if (error := replay_error(config)) > parity.tolerance(config.precision):
        raise RunError(f"replays a decoding step with an error of {error:.1e}")
    return error
