"""Imports point one way, between the packages and between gelato's subpackages."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A layer may import only itself and the layers before it.
GELATO_LAYERS = [
    "errors",
    "limits",
    "arrays",
    "results",
    "inputs",
    "tokenization",
    "constraints",
    "config",
    "compiler",
    "guidance",
    "integrations",
    "decoding",
    "distillation",
    "model",
    "__init__",
    "cli",
    "__main__",
]


def find_imports(directory):
    """Yield (path, name parts) for each import, also in functions and under TYPE_CHECKING."""
    for path in sorted((ROOT / directory).rglob("*.py")):
        relative_path = path.relative_to(ROOT)
        package = ".".join(relative_path.parent.parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((relative_path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package).split(".")
                yield from ((relative_path, [*module, alias.name]) for alias in node.names)


def get_imported_layer(parts):
    """`import gelato` and `from gelato import load` import the package's `__init__`."""
    return parts[1] if len(parts) > 1 and parts[1] in GELATO_LAYERS else "__init__"


def test_every_gelato_module_is_in_a_layer():
    paths = [path.relative_to(ROOT / "gelato") for path in (ROOT / "gelato").rglob("*.py")]
    assert {path.parts[0].removesuffix(".py") for path in paths} == set(GELATO_LAYERS)


def test_no_gelato_layer_imports_a_later_one():
    violations = []
    for path, parts in find_imports("gelato"):
        layer_index = GELATO_LAYERS.index(path.parts[1].removesuffix(".py"))
        if parts[0] == "gelato" and GELATO_LAYERS.index(get_imported_layer(parts)) > layer_index:
            violations.append(f"{path} imports {'.'.join(parts)}")
    assert violations == []


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("pc_core", {"gelato", "tiramisu", "eval"}),
        ("gelato", {"tiramisu", "eval"}),
        ("tiramisu", {"gelato", "eval"}),
    ],
)
def test_packages_import_only_downwards(package, forbidden):
    assert [(path, parts) for path, parts in find_imports(package) if parts[0] in forbidden] == []


def test_one_module_of_the_integration_imports_submodules_of_transformers():
    imports = find_imports("gelato/integrations")
    names = {path.name for path, parts in imports if parts[0] == "transformers" and len(parts) > 2}
    assert names == {"internals.py"}
