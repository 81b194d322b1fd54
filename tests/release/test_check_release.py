"""The check that stands between a tag and the hub."""

import sys

import pytest

import build
from check_release import problems
from outside import run


@pytest.mark.parametrize(
    ("tag", "hub_version", "repo", "complaint"),
    [
        ("v2.3.0", 2, "owner/name", None),
        ("v2.3.1", 2, "owner/name", "expected v2.3.0"),
        ("v2.3.0", 1, "owner/name", "build.toml has version 1"),
        ("v2.3.0", 2, "org/mxfp4-gemm", "placeholder"),
    ],
)
def test_each_mistake_is_named(tag, hub_version, repo, complaint, tmp_path):
    (tmp_path / "pyproject.toml").write_text('project.version = "2.3.0"')
    (tmp_path / "build.toml").write_text(f'[general]\nversion = {hub_version}\nhub.repo-id = "{repo}"')

    assert [complaint in problem for problem in problems(tag, tmp_path)] == ([True] if complaint else [])


def test_the_command_fails_on_a_wrong_tag_and_the_projects_own_versions_agree():
    result = run(sys.executable, "tools/check_release.py", "v0.0.0", cwd=build.ROOT, check=False)

    assert result.returncode == 1
    assert "the tag is v0.0.0" in result.stderr
    assert "build.toml has version" not in result.stderr
