"""Recognizes generated files by name, in a repository that does not ignore them."""

import re
from enum import Enum, auto
from fnmatch import translate


class ArtifactKind(Enum):
    CACHE = auto()
    """Never reported."""
    DEPENDENCIES = auto()
    BUILD_OUTPUT = auto()
    """Source directories can have the same names, so these prevent a workspace's removal."""


_NAMES = {
    ArtifactKind.CACHE: "__pycache__/ .pytest_cache/ .mypy_cache/ .ruff_cache/ .hypothesis/ *.pyc .coverage .DS_Store",
    ArtifactKind.DEPENDENCIES: (
        "node_modules/ bower_components/ .venv/ venv/ .tox/ .nox/ .gradle/ .terraform/ *.egg-info/"
    ),
    ArtifactKind.BUILD_OUTPUT: "build/ dist/ target/ _build/ .next/ .nuxt/ .svelte-kit/ coverage/ htmlcov/ *.o *.class",
}
_PATTERN = re.compile(
    "|".join(f"(?P<{kind.name}>{'|'.join(map(translate, names.split()))})" for kind, names in _NAMES.items())
)


def list_artifact_prefixes(path: str) -> list[tuple[str, ArtifactKind]]:
    """Return each prefix of `path` that has the name of an artifact, outermost first. A directory ends in a slash."""
    prefixes, end = [], 0
    for part in re.findall(r"[^/]+/?", path):
        end += len(part)
        if match := _PATTERN.match(part):
            prefixes.append((path[:end], ArtifactKind[str(match.lastgroup)]))
    return prefixes
