"""Refuse to publish a tag that disagrees with the project's versions, or to the placeholder repository."""

import argparse
import sys
from pathlib import Path

import build

PLACEHOLDER_OWNER = "org"


def problems(tag: str, root: Path = build.ROOT) -> list[str]:
    """List the reasons why `tag` must not be published."""
    general = build.read_config(root)["general"]
    version = build.read_config(root, "pyproject.toml")["project"]["version"]
    found = []
    if tag != f"v{version}":
        found.append(f"the tag is {tag}, but pyproject.toml has version {version}: expected v{version}")
    if version.partition(".")[0] != str(general["version"]):
        found.append(f"build.toml has version {general['version']}: expected the major number of {version}")
    if general["hub"]["repo-id"].partition("/")[0] == PLACEHOLDER_OWNER:
        found.append("repo-id in build.toml is still the placeholder: set it to your repository on the hub")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag", help="the git tag, such as v1.0.0")
    if found := problems(parser.parse_args().tag):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
