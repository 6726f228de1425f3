"""The labels of the repository and its organisation. Their names are case-sensitive, and need not be unique."""

from collections.abc import Sequence
from itertools import combinations

from adapters.forge.labels import LABEL_COLOR, LabelIndex
from adapters.forge.payloads import Label
from adapters.trackers.forgejo.account import Accounts
from runtime.api import NotFound, SettingsError, Unauthorized, build_path, normalize_name


class LabelCatalog(Accounts):
    async def list_labels(self) -> list[Label]:
        return await super().list_labels() + await self.list_organisation_labels()

    async def list_organisation_labels(self) -> list[Label]:
        try:
            return await self.list_rows("/" + build_path("orgs", self.repo_name.partition("/")[0], "labels"), Label)
        except NotFound:
            return []
        except Unauthorized:
            if not (await self.get_token_owner()).has_user_scope:  # a token for specific repositories cannot read them
                return []
            # The server checks the token's scope before the owner's type. Only a user's repository gives 405 for teams.
            if (await self.request_repo("GET", "teams", allow=(403, 405))).status == 405:
                return []
            raise

    def validate_labels(self, labels: LabelIndex, extra: Sequence[str]) -> None:
        def get_exclusive_scopes(name: str) -> set[str]:
            matches = labels.get(normalize_name(name), ())
            return {label.name.rpartition("/")[0] for label in matches if label.exclusive} - {""}

        keyed_names = [*self.connection.labels.by_key().items(), *((None, name) for name in extra)]
        priorities = set(map(normalize_name, self.connection.labels.priorities))
        for (key, name), (_, other) in combinations(keyed_names, 2):
            pair = {normalize_name(name), normalize_name(other)}
            must_coexist = key and len(pair) == 2 and not pair <= priorities
            if must_coexist and get_exclusive_scopes(name) & get_exclusive_scopes(other):
                raise SettingsError(
                    f"The labels {name!r} and {other!r} are exclusive, so one would evict the other: "
                    f"rename trackers.{self.connection.name}.labels.{key}, or make them not exclusive."
                )

    async def create_label(self, name: str) -> None:
        reply = await self.request_repo("POST", "labels", {"name": name, "color": f"#{LABEL_COLOR}"})
        (await self.get_labels())[normalize_name(name)] = [reply.json(Label)]
