"""What tools/build.py writes."""

import json
import os
import sys

import pytest

import build
from outside import copy_checkout, needs_module, run

BACKENDS = ["cpu", "cuda", "rocm"]


@pytest.fixture
def root(tmp_path):
    return copy_checkout(tmp_path / "checkout")


def build_id(root):
    return json.loads((build.build(root=root) / "torch-cpu" / "metadata.json").read_text())["id"]


@needs_module("kernels")
def test_kernels_parses_build_toml(root):
    from kernels._rust import Build

    Build.open(root)

    config = root / "build.toml"
    config.write_text(config.read_text().replace('"rocm"', '"abacus"'))
    with pytest.raises(ValueError, match="abacus"):
        Build.open(root)


@needs_module("kernels")
@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_parses_the_metadata_and_agrees_with_its_digest(backend, root):
    from kernels import Metadata
    from kernels._rust import Digest

    variant = build.build(root=root) / f"torch-{backend}"
    metadata = Metadata.read_from_file(variant / "metadata.json")

    assert (str(metadata.name), metadata.version) == ("mxfp4-gemm", build.read_config()["general"]["version"])
    assert str(metadata.backend.backend_type) == backend
    assert not metadata.backend.archs, "the loader would refuse every GPU that is not listed"
    assert metadata.digest.files == Digest.hash_variant(metadata.digest.algorithm, variant).files


def test_each_variant_holds_the_whole_package(root):
    sources = build.read_folder(build.package_dir(root))
    del sources["py.typed"]
    output = build.build(root=root)

    assert sorted(path.name for path in output.iterdir()) == [f"torch-{backend}" for backend in BACKENDS]
    for variant in output.iterdir():
        files = build.read_folder(variant)
        del files["_ops.py"], files["metadata.json"]
        assert files == sources, "`pyext` in build.toml must list the extension of every file in the package"


def test_two_builds_of_one_source_are_byte_identical(root, tmp_path):
    used = copy_checkout(tmp_path / "somewhere" / "else")
    build.write_source_ops(used)
    run(sys.executable, "-m", "compileall", "-q", "torch-ext", cwd=used)
    for path in build.package_dir(used).rglob("*"):
        os.utime(path, (0, 0))

    # -S hides every installed package. Before Python 3.11 the builder needs tomli.
    python = [sys.executable, "-S"] if sys.version_info >= (3, 11) else [sys.executable]
    run(*python, "tools/build.py", cwd=root, PYTHONHASHSEED=1)
    run(*python, used / "tools" / "build.py", cwd=tmp_path, PYTHONHASHSEED=2)

    first, second = build.read_folder(root / "build"), build.read_folder(used / "build")
    assert "torch-rocm/metadata.json" in first
    assert first == second


def test_a_rebuild_follows_the_source_and_spares_other_files(root):
    table = build.package_dir(root) / "table.json"
    original = build_id(root)
    (root / "build" / "tuning.json").write_text("{}")

    table.write_text("1")
    with_table = build_id(root)
    table.write_text("2")
    assert len({original, with_table, build_id(root)}) == 3

    table.unlink()
    assert build_id(root) == original
    assert not list((root / "build").rglob("table.json"))
    assert (root / "build" / "tuning.json").exists()


def test_a_symlink_in_the_package_is_refused_before_anything_is_written(root):
    (build.package_dir(root) / "linked").symlink_to(root / "tools")
    result = run(sys.executable, "tools/build.py", cwd=root, check=False)

    assert result.returncode == 1
    assert "linked is a symlink" in result.stderr
    assert not (root / "build").exists()
