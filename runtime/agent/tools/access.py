"""What a run's tools may read and change outside the run's own repository."""

from msgspec.structs import replace

from runtime.agent.run import Run
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.repositories import build_item_id, get_repository_id, split_item_id
from runtime.tracker.audience import may_read_status
from runtime.tracker.locations import Location
from runtime.tracker.repo_resolver import select_repository_id


class RunAccess:
    """Create one for each tool call, because a repository's visibility may change during a run."""

    def __init__(self, run: Run) -> None:
        boards, prefix = run.services.boards, run.agent.prefix
        forge, table = boards.get_forge(prefix), boards.get_repo_table(prefix)
        is_routed = forge and forge.repositories.is_organisation and not run.board.repositories.is_organisation
        self._run, self._table = run, table and replace(table, url="")
        self.host = forge if forge and is_routed else run.board
        """The tracker that has the repositories in which the items of the run's tracker are worked."""
        self.location = boards.locate_run(prefix, run.key or None)
        """The run's own repository."""

    def locate_item(self, item_id: str) -> Location:
        """Return the item's repository, which need not be one in which this run's agent works."""
        board = self._run.board
        if self.host is board or self._table is None:
            return Location(board, get_repository_id(item_id) if board.repositories.is_organisation else "")
        if board.mirror.key(item_id) == self._run.key:
            return self.location
        repository_id = select_repository_id(self._table, self.host, (board, item_id))
        return Location(board) if repository_id is None else Location(self.host, repository_id)

    def may_read(self, source: Location) -> bool:
        """The items of a tracker that is no organisation have the same readers, whatever their repositories."""
        return source.may_share_with(self.location, has_consent=source.board is not self._run.board)

    def may_read_item(self, item: Item) -> bool:
        board = self._run.board
        if item.has(board.labels.tracking) and not board.repositories.is_organisation:
            return may_read_status(Location(board), self.location)
        return self.may_read(self.locate_item(item.id))

    def may_name_item(self, item_id: str) -> bool:
        """An id with `#` names a blocker outside the tracker's repositories, which may be private."""
        if "#" in item_id and self._run.board.repositories.is_organisation:
            return self.location.is_private
        return self.locate_item(item_id).may_be_named_in(self.location)

    def may_write(self, target: Location) -> bool:
        return self.location.may_share_with(target, has_consent=self.location.board is not self._run.board)

    def check_write(self, target: Location) -> None:
        """Raise `BoardmateError` unless the run's text may go to `target`."""
        if not self.may_write(target):
            name = target.repository.name if target.repository else target.board.name
            raise BoardmateError(
                f"This run works in a private repository, so it cannot write to {name}, which has other readers. "
                "Put it in your summary, for a person."
            )

    async def has_authority(self, target: Location) -> bool:
        """Return True if the run may start or stop work in `target`.

        Outside its own repository, a run on an item has only the authority that all who wrote its thread have.
        """
        board, item = self._run.board, self._run.item
        if not self._run.key or target == self.location or target.board is not board or not target.is_in_organisation:
            return True
        entry = item and board.mirror.entry(item.id)
        if not entry or (entry.record and not entry.record.operator):
            return False
        if normalize_name(entry.item.author) in board.inbox.trust.machines and not entry.record:
            return False
        keys = filter(None, (self._run.key, self._run.services.boards.get_pull_key(self._run.job)))
        threads = (self._run.services.boards.locate_item(key) for key in keys)
        notes = [note for host, item_id in threads for note in host.mirror.notes(item_id) if note.source != "outsider"]
        accounts = {entry.item.author, *(note.author for note in notes if not (note.record and note.record.operator))}
        any_item_id = build_item_id("0", target.repository_id)
        return all([await board.trusts_account(account, item_id=any_item_id) for account in sorted(accounts)])

    async def check_authority(self, target: Location) -> None:
        if not await self.has_authority(target):
            name = target.repository.name if target.repository else target.board.name
            raise BoardmateError(
                f"This run cannot offer, move or block items of {name}, because its own item was written or commented "
                "on by someone who cannot write there, or was written by an agent. Put it in your summary."
            )

    def find_repository(self, name: str) -> Location | None:
        """Return the repository `name` of `host`, or None if there is none that the run may read."""
        repository = self.host.repositories.find_repository(name)
        location = Location(self.host, repository.id) if repository else None
        return location if location and self.may_read(location) else None

    def parse_item_id(self, name: str) -> str | None:
        """Return the id for `12`, `#12`, `site#12`, `acme/site#12` or an id, in an organisation.

        Return None if `name` has another form, or is in a repository that the run may not read.
        """
        names = self._run.board.names
        repository_name, number = names.split_reference(name)
        if repository_name:
            location = self.find_repository(repository_name)
        else:
            number, repository_id = split_item_id(number)
            location = Location(self._run.board, repository_id or self.location.repository_id)
        if not (
            location and location.repository and self.may_read(location) and (parsed := names.parse_number(number))
        ):
            return None
        return build_item_id(parsed, location.repository_id)
