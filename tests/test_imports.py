"""A folder imports only from those before it, and commands that touch only data start without Paddle."""

import ast
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.shared_data import ROOT
from tests.tiny import run

ORDER = [
    *("common", "arguments", "data", "packing", "kernels"),
    *("ops", "models", "objectives", "parallel", "weights", "inference", "rewards", "episodes", "run", "training"),
    *("planning", "evaluation", "report", "doctor", "cli", "api"),
]
ORACLES = {"torch", "transformers", "trl", "datasets", "peft"}
EXTRAS = {"triton", "paddlenlp", "lm_eval", "visualdl", "tensorboard", "tensorboardX", "wandb"}
PACKAGE = ROOT / "paddle_post"


def imports(source, package):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def wrong_imports(source, path):
    level = ORDER.index(path.split("/")[0].removesuffix(".py"))
    for name in imports(source, ".".join(["paddle_post", *path.split("/")[:-1]])):
        top, _, rest = name.partition(".")
        upward = top == "paddle_post" and rest.partition(".")[0] not in ORDER[: level + 1]
        early_paddle = top == "paddle" and level < ORDER.index("ops") and path != "common/runtime.py"
        if upward or early_paddle or top in ORACLES:
            yield f"{path} imports {name}"


def test_imports_point_one_way():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")]
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in files}
    assert {path.split("/")[0].removesuffix(".py") for path in sources} == set(ORDER)
    assert [wrong for path, source in sources.items() for wrong in wrong_imports(source, path)] == []


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        module: {
            name if name in modules else name.rpartition(".")[0]
            for name in imports(path.read_text(), ".".join(path.relative_to(ROOT).parts[:-1]))
        }
        for module, path in modules.items()
    }
    assert "paddle_post.ops.reference" in graph["paddle_post.ops.gpu.attention"]
    TopologicalSorter(graph).prepare()


def test_each_class_name_means_one_thing():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "source",
    [
        "from paddle_post.training import job",
        "from paddle_post import DPOTrainer",
        "from ...packing import plan",
        "def late():\n    import paddle.nn",
        "import transformers",
    ],
)
def test_each_kind_of_wrong_import_is_noticed(source):
    assert len(list(wrong_imports(source, "data/formats/new.py"))) == 1


def test_the_package_and_the_data_layers_load_without_paddle_or_an_extra():
    modules = "paddle_post, paddle_post.cli, paddle_post.cli.data_commands, paddle_post.data, paddle_post.packing"
    result = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)", cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert not {"paddle", *ORACLES, *EXTRAS} & set(result.stdout.split())
