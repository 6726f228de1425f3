"""The input and the output of a toolchain detector."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Toolchain:
    source: str
    """The lock file or manifest that it was detected from."""
    program: str
    """What must be on PATH."""
    setup: str
    verify: str | None = None


@dataclass(frozen=True)
class Project:
    """The tracked files of one directory, by relative path."""

    paths: frozenset[str]
    contents: Mapping[str, str]

    def find_file(self, *names: str) -> str | None:
        return next((name for name in names if name in self.paths), None)

    def get_text(self, name: str) -> str:
        return self.contents.get(name, "")

    def parse_file(self, name: str) -> object:
        """Return the JSON or TOML document `name`, or None if it is missing or malformed."""
        try:
            document: object = (json.loads if name.endswith(".json") else tomllib.loads)(self.get_text(name))
        except ValueError, RecursionError:
            return None
        return document

    def get_subproject(self, directory: str) -> Project:
        prefix = f"{directory}/"
        return Project(
            frozenset(path.removeprefix(prefix) for path in self.paths if path.startswith(prefix)),
            {path.removeprefix(prefix): text for path, text in self.contents.items() if path.startswith(prefix)},
        )


def get_table(document: object, *keys: str) -> dict[str, Any]:
    """Return the table at `keys` in `document`, or an empty one if there is none."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
