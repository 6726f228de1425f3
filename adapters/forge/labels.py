"""The cache of a repository's labels, and the creation of the protocol's labels."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import anyio

from adapters.forge.payloads import Label
from adapters.forge.repository import RepositoryApi
from runtime.api import Connection, Http, LabelNotFound, normalize_name

LABEL_COLOR = "5b7fa6"
LabelIndex = dict[str, list[Label]]
"""Labels by normalized name. Forgejo allows several with the same name."""


def list_missing_names(expected: Iterable[str], present: Iterable[str]) -> tuple[str, ...]:
    """Return the names in `expected` that are not in `present`, compared in normalized form."""
    normalized = set(map(normalize_name, present))
    return tuple(name for name in expected if normalize_name(name) not in normalized)


def index_labels(labels: Iterable[Label]) -> LabelIndex:
    index: LabelIndex = {}
    for label in labels:
        index.setdefault(normalize_name(label.name), []).append(label)
    return index


class LabelVerbs(RepositoryApi):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self._labels: LabelIndex | None = None
        self._labels_lock = anyio.Lock(fast_acquire=True)

    @abstractmethod
    def validate_labels(self, labels: LabelIndex, extra: Sequence[str]) -> None:
        """Raise `SettingsError` if the protocol's labels and `extra` cannot be used with the existing `labels`."""

    @abstractmethod
    async def create_label(self, name: str) -> None: ...

    async def list_labels(self) -> list[Label]:
        return await self.list_rows("labels", Label)

    async def get_labels(self, refresh: bool = False) -> LabelIndex:
        """Return the cached labels, reloaded first if `refresh`. Concurrent reloads share their requests."""
        stale = self._labels
        if refresh or stale is None:
            async with self._labels_lock:
                if self._labels is stale:
                    self._labels = index_labels(await self.list_labels())
        assert self._labels is not None
        return self._labels

    async def resolve_labels(self, names: Sequence[str], refresh: bool = False) -> list[list[Label]]:
        """Return the labels that have each of `names`. Raise `Rejected` if one is missing even after a reload."""
        labels = self._labels or {}
        if refresh or any(normalize_name(name) not in labels for name in names):
            labels = await self.get_labels(refresh=True)
            if missing := list_missing_names(names, labels):
                raise LabelNotFound(f"{self.repo_name} has no label {missing[0]!r}.")
        return [labels[normalize_name(name)] for name in names]

    async def list_label_ids(self) -> Mapping[str, Sequence[str]]:
        labels = await self.get_labels(refresh=True)
        return {name: [str(label.id) for label in matches] for name, matches in labels.items()}

    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        labels = await self.get_labels(refresh=True)
        self.validate_labels(labels, extra)
        missing: dict[str, str] = {}
        for name in list_missing_names((*self.connection.labels.by_key().values(), *extra), labels):
            missing.setdefault(normalize_name(name), name.strip())
        if not create or self.connection.read_only:
            return list(missing.values())
        for name in missing.values():
            await self.create_label(name)
        return []
