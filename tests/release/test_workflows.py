"""The GitHub workflows."""

import re
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import build
from outside import needs_program, run

WORKFLOWS = sorted((build.ROOT / ".github" / "workflows").glob("*.yml"))


@pytest.fixture(scope="module")
def workflows():
    yaml = pytest.importorskip("yaml")
    # The base loader keeps `on` a string, where the others read it as True.
    return {path.name: yaml.load(path.read_text(), yaml.BaseLoader) for path in WORKFLOWS}


def steps(workflow):
    return [step for job in workflow["jobs"].values() for step in job.get("steps", [])]


def deletes(step):
    return "rm -rf" in step.get("run", "")


@needs_program("actionlint")
def test_actionlint_passes():
    assert run("actionlint", *WORKFLOWS, cwd=build.ROOT).stdout == ""


@pytest.mark.parametrize("name", [path.name for path in WORKFLOWS])
def test_a_workflow_can_only_read_and_pins_its_actions(name, workflows):
    workflow = workflows[name]
    assert workflow["permissions"] == {"contents": "read"}
    assert not any("permissions" in job or "secrets" in job for job in workflow["jobs"].values())
    for action in (step["uses"] for step in steps(workflow) if "uses" in step):
        assert re.fullmatch(r"[\w./-]+@[0-9a-f]{40}", action)


def test_a_pull_request_is_tested_and_built_without_secrets(workflows):
    ci = workflows["ci.yml"]
    commands = [step.get("run", "") for step in steps(ci)]

    assert "pull_request" in ci["on"]
    assert "bash .ci/run" in commands
    assert any(command.startswith("nix build") for command in commands)
    assert "secrets." not in str(ci)


def test_only_a_checked_tag_that_passed_the_tests_is_uploaded(workflows):
    release = workflows["release.yml"]
    publish = release["jobs"]["publish"]
    *before, upload = publish["steps"]

    assert list(release["on"]) == ["push"] and list(release["on"]["push"]) == ["tags"]
    assert release["jobs"][publish["needs"]]["uses"] == "./.github/workflows/ci.yml"
    assert "if" not in publish
    assert any("tools/check_release.py" in step.get("run", "") for step in before)
    assert upload["run"].endswith(".#build-and-upload")
    assert upload["env"] == {"HF_TOKEN": "${{ secrets.HF_TOKEN }}"}
    assert str(release).count("secrets.") == 1


@pytest.mark.parametrize("name", [path.name for path in WORKFLOWS])
def test_a_job_frees_disk_space_before_it_installs_nix(name, workflows):
    jobs = [job["steps"] for job in workflows[name]["jobs"].values() if "nix-installer" in str(job)]
    assert jobs
    for job in jobs:
        installer = next(i for i, step in enumerate(job) if "nix-installer" in step.get("uses", ""))
        assert any(map(deletes, job[:installer]))


def test_a_release_frees_the_space_that_the_tested_build_had(workflows):
    jobs = workflows["ci.yml"]["jobs"]["build"], workflows["release.yml"]["jobs"]["publish"]
    ci, release = (list(filter(deletes, job["steps"])) for job in jobs)
    assert ci == release


def test_nothing_is_deleted_on_a_self_hosted_runner(workflows):
    conditions = {step.get("if") for workflow in workflows.values() for step in steps(workflow) if deletes(step)}
    assert conditions == {"runner.environment == 'github-hosted'"}


def test_kernels_accepts_only_the_signers_that_the_docs_name():
    """Releases go unsigned because of this list. If it changes, signing may have become worth its permission."""
    spec = PathFinder.find_spec("kernels")
    if spec is None:
        pytest.skip("kernels is not installed")
    # Read, not imported: the module needs sigstore.
    (source,) = Path(spec.origin).parent.rglob("verify.py")
    signers = set(re.findall(r"github\.com/([\w-]+/[\w-]+)/\.github/workflows/", source.read_text()))
    page = (build.ROOT / "docs" / "publishing.md").read_text()
    section = page.partition("\n## Signatures\n")[2].partition("\n## ")[0]

    assert signers and signers == set(re.findall(r"`([\w-]+/[\w-]+)`", section))
