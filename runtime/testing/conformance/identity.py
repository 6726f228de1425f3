"""Checks of who may act on the board, and of which board it is."""

from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import Subject, expect


async def only_known_accounts_can_write(subject: Subject) -> None:
    client: port.Permissions = subject.require_protocol(port.Permissions)
    expected_by_account = {await subject.writer.whoami(): True}
    if not subject.traits.own_board:  # such a board has no accounts: whoever can edit its files is a writer
        expected_by_account[subject.unknown_account] = False
    for account, expected in expected_by_account.items():
        actual = await client.can_write(account)
        expect(actual is expected, f"can_write({account!r}) is {expected}", actual)


async def only_known_accounts_are_members(subject: Subject) -> None:
    client: port.Members = subject.require_protocol(port.Members)
    for account, expected in ((await subject.writer.whoami(), True), (subject.unknown_account, False)):
        actual = await client.is_member(account)
        expect(actual is expected, f"is_member({account!r}) is {expected}", actual)


async def the_board_uid_is_stable(subject: Subject) -> None:
    client: port.BoardIdentity = subject.require_protocol(port.BoardIdentity)
    before = await client.get_board_uid()
    await subject.create_item()
    after = await client.get_board_uid()
    expect(before and before == after, f"the uid is not empty, and stays {before!r}", after)


CHECKS = (
    only_known_accounts_can_write,
    only_known_accounts_are_members,
    the_board_uid_is_stable,
)
