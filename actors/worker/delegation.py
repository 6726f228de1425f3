"""Records that a job's item is delegated to the fleet, so that removing the delegate releases it."""

from actors.worker.handle import JobHandle
from runtime.api import normalize_name
from runtime.domain.rules.identity import is_delegated


def record_delegation(handle: JobHandle) -> None:
    """A takeover also counts the claim that it continues, since the delegate may have been removed meanwhile."""
    if handle.claim.is_delegated:
        return
    board, item, identity = handle.board, handle.item, handle.board.get_identity(handle.prefix)
    top = board.get_top_claim(handle.item_id) if item.has(board.labels.claimed) else None
    is_own_account = top is not None and normalize_name(top.note.author) == normalize_name(identity.account)
    was_delegated = is_own_account and top is not None and top.claim.is_delegated and top.claim.state != "released"
    if was_delegated or is_delegated(item, identity):
        handle.update_claim(is_delegated=True)
