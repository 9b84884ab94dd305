"""Private names of torch stand in core/torch_private.py and nowhere else."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import thinner
from thinner.core import torch_private

SOURCES = [
    path for path in Path(thinner.__file__).parent.rglob("*.py") if path != Path(torch_private.__file__)
]
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


MODULE_FIELDS = {*filter(is_private, dir(nn.Module())), "_orig_mod", "_reset_parameters"}


def defined_in(tree):
    """Yield the names of the functions, classes and fields that some code makes, and those set on self."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def private_uses(tree, ours):
    """Yield each private import from torch, private attribute that is not `ours`, and field of a module."""
    own = set(defined_in(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if parts[0] == "torch" and any(map(is_private, parts)):
                        yield ".".join(parts)
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in own:
                pass
            case ast.Attribute(attr=name) if is_private(name):
                if name not in ours or name in MODULE_FIELDS or ast.unparse(node).startswith("torch."):
                    yield name
            case ast.Constant(value=str(text)) if text in MODULE_FIELDS:
                yield text


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.conv import _ConvNd",
        "torch._check(x)",
        "op._schema",
        "self._modules",
        "vars(module)['_parameters']",
    ],
)
def test_each_way_to_name_something_private_is_seen(code):
    assert list(private_uses(ast.parse(code), {"_check"}))


def test_no_other_file_names_anything_private():
    trees = {path: ast.parse(path.read_bytes()) for path in SOURCES}
    ours = NAMED_TUPLE.union(*map(defined_in, trees.values()))
    assert {f"{path}: {name}" for path, tree in trees.items() for name in private_uses(tree, ours)} == set()


def test_sympy_is_imported_only_when_a_symbolic_name_is_asked_for():
    code = (
        "import sys, thinner.core.torch_private as private\n"
        "assert 'sympy' not in sys.modules\n"
        "assert private.Mod(7, 4) == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
