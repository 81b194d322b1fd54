"""The package obeys the hub's rules, and the check notices each way of breaking them."""

import pytest

import build
import mxfp4_gemm
from hub_rules import exports, violations
from outside import needs_program, run

LAYER = '''\
class Layer(nn.Module):
    """Stateless."""
    weight: torch.Tensor
    has_backward = False
    can_torch_compile: bool = True
    def forward(self, x): ...
'''
LAWFUL = {
    "__init__.py": '__all__ = ["layers"]',
    "layers.py": LAYER + '__all__ = ["Layer"]',
    "ops.py": '@torch.library.custom_op(add_op_namespace_prefix("f"))\ndef f(): ...\n@f.register_fake\ndef _(): ...',
    "gemm/kernel.py": "import math, triton.language\nfrom torch import nn\nfrom .._ops import ops",
}


def plant(package, files):
    for name, source in files.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(source)
    return package


def test_the_package_obeys_the_rules():
    assert violations(build.package_dir()) == []


def test_the_builder_sees_every_export():
    assert exports(build.package_dir()) == mxfp4_gemm.__all__


@needs_program("git")
@pytest.mark.skipif(not (build.ROOT / ".git").exists(), reason="not a git checkout")
def test_the_generated_ops_module_is_not_tracked():
    assert run("git", "ls-files", "torch-ext/*/_ops.py", cwd=build.ROOT).stdout == ""


def test_a_lawful_package_passes(tmp_path):
    assert violations(plant(tmp_path, LAWFUL)) == []


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("a.py", "import numpy", "a.py:1: imports numpy"),
        ("a.py", "def f():\n    from safetensors.torch import load", "a.py:2: imports safetensors.torch"),
        ("a.py", "from mxfp4_gemm import ops", "imports mxfp4_gemm"),
        ("a.py", 'importlib.import_module("mxfp4_gemm.ops")', "imports mxfp4_gemm.ops"),
        ("a.py", "from ..tools import build", "outside the package"),
        ("a.py", "try:\n    from ._ops import ops\nexcept ImportError: ...", "inside a try"),
        ("a.py", "try:\n    from . import _ops\nexcept ImportError: ...", "inside a try"),
        ("a.py", '@torch.library.custom_op("mx::f")\ndef f(): ...', "without add_op_namespace_prefix"),
        ("a.py", "@register_fake(NAME)\ndef f(): ...", "without add_op_namespace_prefix"),
        ("a.py", 'f = custom_op(name="mx::f", fn=g)', "without add_op_namespace_prefix"),
        ("a.py", 'torch.library.Library("mx", "DEF")', "without add_op_namespace_prefix"),
        ("__init__.py", '__all__ = sorted(["layers"])', "not a literal list"),
        ("__init__.py", '__all__ = ["matmul"]', "layers is missing from __all__"),
        ("layers.py", LAYER + "    def __init__(self): ...", "layers.py:7: Layer has an extra member"),
        ("layers.py", LAYER + "    def helper(self): ...", "extra member"),
        ("layers.py", LAYER + "    block: int = 32", "extra member"),
        ("layers/linear.py", LAYER + "    block = 32", "extra member"),
        ("layers.py", LAYER.replace("nn.Module", "Linear"), "does not derive from nn.Module"),
        ("layers.py", LAYER, "Layer is missing from the layers' __all__"),
        ("layers.py", "class Layer(nn.Module): ...", "has no forward"),
    ],
)
def test_a_planted_breach_is_found(name, source, complaint, tmp_path):
    assert complaint in "\n".join(violations(plant(tmp_path, {**LAWFUL, name: source})))
