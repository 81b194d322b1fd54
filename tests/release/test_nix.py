"""The flake and its lock, as far as nix can check them without the network."""

import json
import re
import shutil

import pytest

import build
from outside import needs_program, run

LOCK = json.loads((build.ROOT / "flake.lock").read_text())

# Stands in for kernel-builder. Like the real function, it takes `self` and `path`, and reads build.toml there.
BUILDER = """{
  outputs = { self }: {
    lib.genKernelFlakeOutputs = { self, path }: {
      config = assert self ? outPath; builtins.fromTOML (builtins.readFile (path + "/build.toml"));
    };
  };
}"""


@pytest.fixture
def nix(tmp_path):
    """Run nix on a copy of the flake, with a store of its own so that it needs neither root nor a daemon."""
    flake = tmp_path / "flake"
    flake.mkdir()
    for name in ("flake.nix", "flake.lock", "build.toml"):
        shutil.copy(build.ROOT / name, flake)
    folders = ["NIX_STORE_DIR", "NIX_STATE_DIR", "NIX_LOG_DIR", "NIX_CONF_DIR", "XDG_CACHE_HOME"]
    variables = {name: tmp_path / name.lower() for name in folders}
    variables["NIX_CONFIG"] = "experimental-features = nix-command flakes\nuse-registries = false\nbuild-users-group ="

    def call(*arguments):
        return json.loads(run("nix", *arguments, "--offline", "--json", cwd=flake, **variables).stdout)

    return call


def test_the_builder_is_pinned_to_one_commit_in_both_files():
    (pin,) = re.findall(r'"github:huggingface/kernels/([0-9a-f]{40})"', (build.ROOT / "flake.nix").read_text())
    builder = LOCK["nodes"]["kernel-builder"]
    assert builder["original"]["rev"] == builder["locked"]["rev"] == pin


@needs_program("nix")
def test_nix_accepts_the_lock_as_it_is(nix):
    assert nix("flake", "metadata", "--no-update-lock-file", "path:.")["locks"] == LOCK


@needs_program("nix")
def test_the_flake_hands_the_project_to_the_builder(nix, tmp_path):
    (tmp_path / "builder").mkdir()
    (tmp_path / "builder" / "flake.nix").write_text(BUILDER)
    override = ["--no-write-lock-file", "--override-input", "kernel-builder", f"path:{tmp_path / 'builder'}"]

    assert nix("eval", *override, "path:.#config") == build.read_config()
