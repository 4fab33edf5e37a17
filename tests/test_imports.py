"""A folder imports only from those before it."""

import ast

from tests.shared_data import ROOT

ORDER = "common arguments data packing ops models objectives parallel checkpoint scoring trainer cli".split()  # noqa: SIM905
ORACLES = {"torch", "transformers", "trl", "datasets", "peft"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    package = ROOT / "paddle_post"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(ORDER)
    for level, folder in enumerate(ORDER):
        for path in (package / folder).rglob("*.py"):
            for top, *rest in (name.split(".") for name in imports(path)):
                assert top not in ORACLES, path
                assert top != "paddle_post" or rest[0] in ORDER[: level + 1], (path, rest)
                assert top != "paddle" or level >= ORDER.index("ops") or path.name == "runtime.py", path
