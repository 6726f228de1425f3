"""A project's labels, which include those of its groups."""

from collections.abc import Sequence
from itertools import combinations

from adapters.forge.labels import LABEL_COLOR, LabelIndex
from adapters.trackers.gitlab.api import GitLabApi
from runtime.api import Rejected, SettingsError, normalize_name

MAX_LABEL_LENGTH = 255


def get_scope(name: str) -> str:
    """Return the text before the last `::`. On a paid tier, an item has at most one label of a scope."""
    return normalize_name(name).rpartition("::")[0]


def find_name_problem(name: str) -> str | None:
    """Return why GitLab has no label `name`, as a clause, or None if it may have one."""
    if "," in name:
        return "contains a comma, which GitLab does not allow in a label"
    if len(name) > MAX_LABEL_LENGTH:
        return f"is longer than the {MAX_LABEL_LENGTH} characters that GitLab allows"
    return None


class ProjectLabels(GitLabApi):
    def validate_labels(self, labels: LabelIndex, extra: Sequence[str]) -> None:
        """Scopes are checked on every tier: only an administrator can read the tier, and it may change."""
        keyed_names = self.connection.labels.by_key()
        for key, name in keyed_names.items():
            if problem := find_name_problem(name):
                raise self.build_settings_error(f"labels.{key}", problem)
        priorities = set(map(normalize_name, self.connection.labels.priorities))
        for (key, name), (_, other) in combinations([*keyed_names.items(), *(("", name) for name in extra)], 2):
            pair = {normalize_name(name), normalize_name(other)}
            must_coexist = key and len(pair) == 2 and not pair <= priorities
            if must_coexist and get_scope(name) and get_scope(name) == get_scope(other):
                raise SettingsError(
                    f"The labels {name!r} and {other!r} have the same scope, so one would evict the other: "
                    f"rename trackers.{self.connection.name}.labels.{key}."
                )

    async def create_label(self, name: str) -> None:
        if problem := find_name_problem(name):
            raise Rejected(f"The label {name[:80]!r} {problem}.")
        try:
            await self.request_repo("POST", "labels", {"name": name, "color": f"#{LABEL_COLOR}"}, kind="idempotent")
        except Rejected:
            if normalize_name(name) not in await self.get_labels(refresh=True):  # another fleet may have created it
                raise
