"""Derives `setup` and `verify` from a repository's lock files and manifests. No I/O; imports no other package.

The commands run in the sandbox, where only the clone and the item's home directory can be written.
"""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from runtime.cli.setup.toolchains.node import detect_node
from runtime.cli.setup.toolchains.others import detect_bundler, detect_cargo, detect_composer, detect_go
from runtime.cli.setup.toolchains.project import Project, Toolchain
from runtime.cli.setup.toolchains.python import detect_python

_DETECTORS = (detect_node, detect_python, detect_cargo, detect_go, detect_bundler, detect_composer)
_PARSED_NAMES = ("package.json", "yarn.lock", "pyproject.toml", "Pipfile", "*requirements*.txt", "composer.json")
_AUXILIARY_DIRECTORIES = frozenset(
    {"doc", "docs", "example", "examples", "sample", "samples", "test", "tests", "testdata", "fixtures", "e2e"}
    | {"vendor", "third_party", "node_modules", "scripts", "tools", "benchmarks", "fuzz", "template", "templates"}
)
MAX_SUBPROJECTS = 4
"""More directories of one language than this are a collection of projects, with no evident set-up."""


@dataclass(frozen=True)
class Commands:
    toolchains: tuple[Toolchain, ...] = ()

    @property
    def setup(self) -> str | None:
        return " && ".join(toolchain.setup for toolchain in self.toolchains) or None

    @property
    def verify(self) -> str | None:
        return " && ".join(toolchain.verify for toolchain in self.toolchains if toolchain.verify) or None


def is_parsed(path: str) -> bool:
    """Return True if `derive_commands` may need the content of `path`, and not only its name."""
    *directories, name = path.split("/")
    if directories[-1:] == ["requirements"]:
        return len(directories) <= 2 and name.endswith(".txt")
    return len(directories) <= 1 and any(fnmatchcase(name, pattern) for pattern in _PARSED_NAMES)


def derive_commands(paths: Iterable[str], contents: Mapping[str, str]) -> Commands:
    """`paths` are the tracked files. `contents` has the text of those for which `is_parsed` is true.

    A language with no project at the root is looked for one level down, as in `backend/` and `frontend/`.
    """
    root = Project(frozenset(paths), contents)
    directories = {path.partition("/")[0] for path in root.paths if path.count("/") == 1 and path.isprintable()}
    subprojects = {
        name: root.get_subproject(name)
        for name in sorted(directories)
        if name.lower() not in _AUXILIARY_DIRECTORIES and not name.startswith((".", "-"))
    }
    toolchains: list[Toolchain] = []
    for detect in _DETECTORS:
        if toolchain := detect(root):
            toolchains.append(toolchain)
            continue
        nested = [_move_into(name, found) for name, project in subprojects.items() if (found := detect(project))]
        toolchains += nested if len(nested) <= MAX_SUBPROJECTS else []
    return Commands(tuple(toolchains))


def _move_into(directory: str, toolchain: Toolchain) -> Toolchain:
    prefix = f"(cd {shlex.quote(directory)} && "
    return replace(
        toolchain,
        source=f"{directory}/{toolchain.source}",
        setup=f"{prefix}{toolchain.setup})",
        verify=toolchain.verify and f"{prefix}{toolchain.verify})",
    )
