"""Compile, check, time or tune the Triton kernels. It needs Triton and NumPy, torch to run them, and never Paddle."""

import argparse
import multiprocessing.pool
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_post.kernels.checking import KernelCase
    from tools.kernels.torch_device import TorchDevice

ROOT = Path(__file__).resolve().parent.parent
MOST_PROCESSES, SECONDS_A_CASE = 15, 180  # of `check` and `tune` on a GPU
Step = tuple[str, Callable[[], Iterator[tuple[bool, str]]]]  # a name, and lines that each say whether they are a fault


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for steps in (compile_steps, check_steps, bench_steps, tune_steps):
        command = commands.add_parser(steps.__name__.removesuffix("_steps"), help=steps.__doc__)
        command.set_defaults(steps=steps)
        command.add_argument("--only", nargs="+", metavar="NAME", help="Some of the kernels, such as attention.")
        if steps is compile_steps:
            capabilities = [80, 89, 90, 100]
            command.add_argument("--capability", nargs="+", type=int, choices=capabilities, default=capabilities)
        else:
            command.add_argument("--interpret", action="store_true", help="Run toy sizes on the CPU, without a GPU.")
    return parser.parse_args()


def chosen(names: list[str], options: argparse.Namespace) -> list[str]:
    if unknown := set(options.only or ()) - set(names):
        sys.exit(f"error: --only takes {', '.join(names)}, and not {', '.join(sorted(unknown))}.")
    return options.only or names


def case_modules(options: argparse.Namespace) -> list[ModuleType]:
    from paddle_post.kernels import checking

    modules = checking.case_modules()
    return [modules[name] for name in chosen(list(modules), options)]


def torch_device(options: argparse.Namespace) -> "TorchDevice":
    import torch

    from tools.kernels import torch_device

    if not (options.interpret or torch.cuda.is_available()):
        sys.exit("error: torch finds no GPU here. With --interpret, toy sizes run on the CPU.")
    place = "the interpreter" if options.interpret else torch.cuda.get_device_name()
    print(f"On {place}, with torch {torch.__version__}.")
    return torch_device.interpreter() if options.interpret else torch_device.gpu()


def compile_steps(options: argparse.Namespace) -> Iterator[Step]:
    """Build every kernel at real models' shapes, without a GPU."""
    from paddle_post.kernels.device import A100, B200, H100, L40S, Card
    from tools.kernels.compiling import build

    def built(case: "KernelCase", card: Card) -> Iterator[tuple[bool, str]]:
        for each in build(case, card):
            figures = f"{each.registers} registers, {each.shared_memory / 1024:.0f} KiB shared, {each.spills} spills"
            yield bool(each.faults), "; ".join([f"{each.kernel}: {figures}", *each.faults])

    for capability in options.capability:
        card = {80: A100, 89: L40S, 90: H100, 100: B200}[capability]
        for module in case_modules(options):
            yield from ((f"{capability / 10} {case}", partial(built, case, card)) for case in module.MODELS)


def check_steps(options: argparse.Namespace) -> Iterator[Step]:
    """Compare every kernel with its float64 formula."""
    device, modules = torch_device(options), case_modules(options)
    real = [] if options.interpret else [case.checkable() for module in modules for case in module.MODELS]
    cases = list(dict.fromkeys([*real, *(case for module in modules for case in module.SMALL)]))

    def compared(case: "KernelCase", find_errors: Callable[[], dict[str, float]]) -> Iterator[tuple[bool, str]]:
        errors = find_errors()
        worst = max(errors, key=errors.__getitem__)
        yield errors[worst] > case.tolerance(), f"error {errors[worst]:.1e} in {worst}, limit {case.tolerance():.0e}"

    if options.interpret:
        yield from ((str(case), partial(compared, case, partial(case.errors, device))) for case in cases)
        return
    with worker_pool() as pool:
        results = [pool.apply_async(errors_on_gpu, [case]) for case in cases]
        for case, result in zip(cases, results, strict=True):
            yield str(case), partial(compared, case, partial(result.get, SECONDS_A_CASE))


def worker_pool() -> multiprocessing.pool.Pool:
    """Compiling takes most of the time. Each task gets a new process, since a CUDA error lasts as long as its own."""
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    return context.Pool(min(len(os.sched_getaffinity(0)), MOST_PROCESSES), find_kernels, maxtasksperchild=1)


def errors_on_gpu(case: "KernelCase") -> dict[str, float]:
    from tools.kernels.torch_device import gpu

    try:
        return case.errors(gpu())
    except Exception:  # Triton's exceptions do not all survive pickling
        raise RuntimeError(traceback.format_exc()) from None


def bench_steps(options: argparse.Namespace) -> Iterator[Step]:
    """Time the kernels beside their peers. A missed target is a fault."""
    from tools.kernels import benches
    from tools.kernels.bench import Bench

    bench = Bench(torch_device(options))
    if bench.is_toy:
        print("These are toy sizes, which show only that the benchmark runs. Their ratios mean nothing.")
    else:
        print(f"It multiplies at {bench.matmul_rate / 1e12:.0f} TFLOP/s and copies {bench.bandwidth / 1e9:.0f} GB/s.")

    def measured(name: str) -> Iterator[tuple[bool, str]]:
        for ratio in import_module(f"{benches.__name__}.{name}").measure(bench):
            target = "" if ratio.target is None else f" (target {ratio.target:g})"
            is_missed = not bench.is_toy and ratio.target is not None and not ratio.value >= ratio.target
            yield is_missed, f"{ratio.name}: {ratio.value:.2f}{target} {ratio.detail}"

    names = [module.name for module in pkgutil.iter_modules(benches.__path__)]
    yield from ((name, partial(measured, name)) for name in chosen(names, options))


def tune_steps(options: argparse.Namespace) -> Iterator[Step]:
    """Time each kernel with other tile sizes, and list the fastest beside those in use."""
    from tools.kernels import sweeps, tuning

    torch_device(options)
    all_sweeps = sweeps.toy() if options.interpret else sweeps.real()
    with worker_pool() as pool, tempfile.NamedTemporaryFile() as lock:
        timed = partial(tuning.time_launches, lock=lock.name, interprets=options.interpret)
        started = [
            (sweep, pool.map_async(partial(timed, sweep), tuning.batches(sweep), chunksize=1))
            for name in chosen(list(all_sweeps), options)
            for sweep in all_sweeps[name]
        ]
        for sweep, result in started:
            yield str(sweep.case), partial(tuning.ranking, partial(result.get, SECONDS_A_CASE))


def find_kernels() -> None:
    """The package's `__init__` imports the trainer's dependencies, which a machine for kernels need not have."""
    package = ModuleType("paddle_post")
    package.__path__ = [str(ROOT / "paddle_post")]
    sys.modules.setdefault("paddle_post", package)
    sys.path[0] = str(ROOT)


def main() -> int:
    options, faults, lines = parse_arguments(), 0, 0
    find_kernels()
    print(f"Triton {import_module('triton').__version__}.")
    for name, step in options.steps(options):
        print(name, flush=True)
        try:
            for is_fault, text in step():
                faults, lines = faults + is_fault, lines + 1
                print(f"  {'FAULT' if is_fault else 'ok':<6}{text}", flush=True)
        except Exception:  # the other kernels still have things to say
            faults, lines = faults + 1, lines + 1
            print(f"  FAULT {traceback.format_exc()}", flush=True)
    print(f"{lines - faults} of {lines} are ok.")
    return int(faults > 0 or not lines)


if __name__ == "__main__":
    sys.exit(main())
