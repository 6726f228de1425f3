"""Recognises a Backlog.md project, and reads its configuration."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import yaml
from msgspec import Struct

from adapters.trackers.local import files
from adapters.trackers.local.front_matter import MalformedFile
from runtime.api import SettingsError

STATUS_DIRECTORY = "boardmate"
"""The subdirectory for status issues. Backlog.md does not read it."""
DEFAULT_STATUSES = ("To Do", "In Progress", "Done")
_DIRECTORY_NAMES = ("backlog", ".backlog")
_CONFIG_NAMES = ("config.yml", "config.yaml")
_ROOT_CONFIG_NAME = "backlog.config.yml"
_TITLED_NAME = re.compile(r"([a-z]+)-[0-9][0-9.]* - .*\.md", re.I | re.S)
_SAMPLE_SIZE = 20


class Config(Struct, frozen=True):
    statuses: tuple[str, ...] = DEFAULT_STATUSES
    default_status: str = ""
    priorities: tuple[str, ...] = ()
    task_prefix: str = "task"
    zero_padded_ids: int = 0
    backlog_data_version: str = ""
    """Present from Backlog.md 2 on."""
    backlog_directory: str = ""


class Project(Struct, frozen=True):
    root: Path
    tasks: Path
    """`root / "tasks"`, or `root` for task files that are in no project."""
    prefix: str
    """In lower case, without the hyphen."""
    config_path: Path | None = None


def read_config(path: Path) -> Config:
    """Raise `MalformedFile` or `OSError` if `path` is not a valid configuration file."""
    try:
        values = yaml.load(files.read_snapshot(str(path)).text, yaml.CBaseLoader)
        if not isinstance(values, dict):
            raise MalformedFile("is not `key: value` lines")
        given = {key: value for key, value in values.items() if value not in ("", "null", "~", [])}
        config = msgspec.convert(given, Config, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise MalformedFile(f"is not a valid Backlog.md configuration: {' '.join(str(error).split())}") from error
    if not re.fullmatch(r"\w+", config.task_prefix) or not 0 <= config.zero_padded_ids <= 20:
        raise MalformedFile("needs a `task_prefix` of letters, and a `zero_padded_ids` from 0 to 20")
    return config


def find_project(path: Path, id_prefix: str) -> Project | None:
    """Return the project whose directory, or `tasks` directory, is `path`. Return None for any other board.

    A directory that already has items in Boardmate's own format, named with `id_prefix`, is never a project.
    Raises `SettingsError` if the project's configuration cannot be read.
    """
    path = Path(os.path.abspath(path))
    root = path.parent if path.name == "tasks" and _is_project_root(path.parent) else path
    config_path = _find_config(root)
    tasks = root / "tasks" if _is_project_root(root) else root
    has_status_issues = (root / STATUS_DIRECTORY / ".gitignore").exists()
    if not has_status_issues:
        plain_name = re.compile(rf"{re.escape(id_prefix)}[0-9]+\.md", re.I)
        plain_names = filter(plain_name.fullmatch, _list_names(path))
        if any(not (config_path and _has_id(path / name)) for name in plain_names):
            return None
    if config_path:
        try:
            return Project(root, tasks, read_config(config_path).task_prefix.lower(), config_path)
        except (MalformedFile, OSError) as error:
            raise SettingsError(describe_config_error(config_path, error)) from error
    matches = list(filter(None, map(_TITLED_NAME.fullmatch, sorted(_list_names(tasks)))))
    if not (has_status_issues or any(_has_id(tasks / match[0]) for match in matches[:_SAMPLE_SIZE])):
        return None
    counts, preferred = Counter(match[1].lower() for match in matches), id_prefix.lower().removesuffix("-")
    return Project(
        root, tasks, preferred if preferred in counts else max(counts, key=counts.__getitem__, default="task")
    )


def recognise_project(repository: Path, fleet_directory: Path) -> Mapping[str, str] | None:
    """Return the tracker's keys for the project in the working tree `repository`, or None if it has none."""
    names = [_read_directory_setting(repository / _ROOT_CONFIG_NAME), *_DIRECTORY_NAMES]
    root = next((repository / name for name in names if name and _find_config(repository / name)), None)
    return {"path": os.path.relpath(root, fleet_directory)} if root else None


def describe_config_error(path: Path, error: Exception) -> str:
    return f"{path} cannot be read: {error.strerror}." if isinstance(error, OSError) else f"{path} {error}."


def _is_project_root(path: Path) -> bool:
    return bool(_find_config(path)) or (path.name in _DIRECTORY_NAMES and (path / "tasks").is_dir())


def _find_config(root: Path) -> Path | None:
    """Return the configuration of the project in `root`. One in the repository's root takes precedence."""
    for parent in root.parents if os.path.isdir(root) else ():
        if os.path.isfile(path := parent / _ROOT_CONFIG_NAME):
            setting = _read_directory_setting(path)
            if root in (parent / name for name in ([setting] if setting else _DIRECTORY_NAMES)):
                return path
    paths = (root / name for name in _CONFIG_NAMES)
    return next((path for path in paths if _has_key(path, "project_name|statuses|task_prefix")), None)


def _read_directory_setting(path: Path) -> str:
    with suppress(MalformedFile, OSError):
        return read_config(path).backlog_directory
    return ""


def _has_id(path: Path) -> bool:
    return _has_key(path, "id")


def _has_key(path: Path, key_pattern: str) -> bool:
    """Search the bytes, so that a file with a syntax or encoding error is recognised, and then reported."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(
                    re.search(rb"(?:^|\r|\xef\xbb\xbf)(?:%s) *:" % key_pattern.encode(), file.read(65_536), re.M)
                )
    return False


def _list_names(path: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(path)
    return []
