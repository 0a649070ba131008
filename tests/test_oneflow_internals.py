"""Only `libai.runtime` changes OneFlow's Python or uses its private names, so only it is tied to OneFlow's version."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "libai"
# Private attributes of OneFlow's modules, optimizers and graphs.
ON_INSTANCES = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_default_options", "_c_nn_graph"}


def is_oneflows(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in ("flow", "nn")


def intrusions(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            private = node.attr.startswith("_") and not node.attr.startswith("__")
            of_another = node.attr in ON_INSTANCES and ast.unparse(node.value) != "self"
            if of_another or is_oneflows(node) and (private or isinstance(node.ctx, ast.Store)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setattr", "replaced")):
            yield from (ast.unparse(node) for owner in node.args[:1] if is_oneflows(owner))


def test_no_other_package_reaches_into_oneflow():
    files = (path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "runtime")
    assert not [f"{path.name}: {found}" for path in files for found in intrusions(path.read_text())]


@pytest.mark.parametrize(
    "source",
    ["flow._C.gather(x)", "nn.Parameter.data = x", "setattr(flow.Tensor, name, x)", "module._buffers"],
)
def test_each_kind_of_intrusion_is_noticed(source):
    assert list(intrusions(source))
