"""What every forge client must do, as checks that need one account and no test runner.

The checks open and merge pull requests, so run them on a scratch repository with no branch protection. With pytest:

    @pytest.mark.parametrize("name", forge_conformance.CHECKS)
    async def test_conforms(name, client):
        result = await forge_conformance.run(name, forge_conformance.Subject(client, push_file=push_file))
        assert result.outcome != "failed", result.detail
"""

import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.model.items import Comment
from runtime.domain.model.pulls import InlineComment, Pull, PullChange, PullReview
from runtime.domain.ports.forge import Forge, Merging, PullEditing, RequiredChecks, Reviewing
from runtime.testing import conformance
from runtime.testing.conformance import Result, expect

TITLE, BODY = "Conformance: première", "Made by a conformance check."


@dataclass(kw_only=True)
class Subject(conformance.Subject):
    push_file: Callable[[str, str, str], Awaitable[str]]
    """Takes a branch, a new file's path and its text, and returns the commit. A new branch starts at the default."""

    @property
    def forge(self) -> Forge:
        forge: Forge = self.require_protocol(Forge)
        return forge

    async def open_pull(self, *, is_draft: bool = False) -> Pull:
        """Open a pull request that adds a file of three lines, which has the name of its branch."""
        open_pull = self.require_protocol(PullEditing).open_draft_pull if is_draft else self.forge.open_pull
        branch = f"conformance-{uuid.uuid4().hex[:8]}"
        head = await self.push_file(branch, branch, "one\ntwo\nthree\n")
        pull: Pull = await open_pull(branch, await self.forge.default_branch(), TITLE, BODY)
        self.created += await self.client.fetch([pull.id])
        expect((pull.branch, pull.head, pull.state) == (branch, head, "open"), f"it is open at {head}", pull)
        return pull

    async def wait_for_reviews(self, pull: Pull, bodies: Sequence[str]) -> dict[str, Comment]:
        """Wait until the reviews' comments have `bodies`, each once, and return them by body."""
        comments = await self.wait_until(
            f"the reviews are {bodies}",
            lambda: self.forge.reviews(pull.id),
            lambda got: sorted(comment.body for comment in got) == sorted(bodies),
        )
        return {comment.body: comment for comment in comments}


async def a_branch_has_one_pull_request(subject: Subject) -> None:
    pull = await subject.open_pull()
    repeated = await subject.forge.open_pull(pull.branch, await subject.forge.default_branch(), TITLE, BODY)
    for found in (repeated, await subject.forge.find_pull(pull.branch), await subject.forge.pull(pull.id)):
        expect(found and (found.id, found.head) == (pull.id, pull.head), f"it is pull request {pull.id}", found)
    items = await subject.client.fetch([pull.id])
    expect([item.is_pull for item in items] == [True], "it is also an item with is_pull", items)


async def a_draft_is_edited_and_marked_ready(subject: Subject) -> None:
    editor: PullEditing = subject.require_protocol(PullEditing)
    draft = await subject.open_pull(is_draft=True)
    expect((draft.title, draft.body) == (TITLE, BODY), "the title has no draft prefix", draft)
    body = subject.sign_text("Rewritten.")
    edit = PullChange(title="Renamed", body=body, add_reviewers=(await subject.writer.whoami(),))
    for change, is_draft in ((edit, draft.is_draft), (PullChange(is_draft=False), False)):
        for pull in [await editor.edit_pull(draft.id, change) for _ in range(2)]:
            actual = pull.title, pull.body, pull.is_draft, pull.requested_reviewers
            expect(actual == ("Renamed", body, is_draft, ()), f"{change} changes nothing else", pull)
    identity = await editor.get_commit_identity()
    expect(identity.name and "@" in identity.email, "the commit identity has a name and an address", identity)


async def a_review_and_its_threads_round_trip(subject: Subject) -> None:
    reviewer: Reviewing = subject.require_protocol(Reviewing)
    pull = await subject.open_pull()
    summary, first, second, reply = map(subject.sign_text, ("Summary.", "First.", "Second.", "Reply."))
    comments = InlineComment(pull.branch, 1, first), InlineComment(pull.branch, 3, second)
    await reviewer.submit_review(
        pull.id, PullReview(commit=pull.head, verdict="approve", body=summary, comments=comments)
    )
    found = await subject.wait_for_reviews(pull, [summary, first, second])
    expect(found[summary].verdict is None, "the author's approval is only a comment", found[summary])
    anchors = [anchor for body in (first, second) if (anchor := found[body].anchor)]
    positions = [(anchor.path, anchor.line) for anchor in anchors]
    expect(positions == [(pull.branch, 1), (pull.branch, 3)], "inline comments keep their lines", anchors)
    expect(anchors[0].thread != anchors[1].thread, "each line has its own thread", anchors)
    await reviewer.reply_to_thread(pull.id, anchors[1].thread, reply)
    found = await subject.wait_for_reviews(pull, [summary, first, second, reply])
    anchor = found[reply].anchor
    expect(anchor and anchor.thread == anchors[1].thread, f"the reply is in thread {anchors[1].thread}", anchor)
    expect(len({comment.id for comment in found.values()}) == 4, "ids differ", found)
    results = {await reviewer.resolve_thread(pull.id, anchors[1].thread) for _ in range(2)}
    expect(len(results) == 1, "resolving can be repeated", results)


async def only_the_expected_head_is_merged(subject: Subject) -> None:
    merger: Merging = subject.require_protocol(Merging)
    stale = await subject.open_pull()
    head = await subject.push_file(stale.branch, f"{stale.branch}.txt", "four\n")
    await subject.wait_until(f"the head is {head}", lambda: subject.forge.pull(stale.id), lambda got: got.head == head)

    async def attempt(verb: Callable[[str, str], Awaitable[object]], expected_head: str) -> object:
        """Return the result or the `Rejected` error of `verb`, which is repeated while the forge is busy."""

        async def call() -> object:
            try:
                return await verb(stale.id, expected_head)
            except (Rejected, Unavailable) as error:
                return error

        return await subject.wait_until("the forge decides", call, lambda got: not isinstance(got, Unavailable))

    for verb in (merger.update_branch, merger.merge_pull):
        result = await attempt(verb, stale.head)
        expect(isinstance(result, Rejected), f"{verb.__name__} rejects an earlier head", result)
    await merger.cancel_merge(stale.id)
    result = await attempt(merger.merge_pull, head)
    expect(result in ("merged", "scheduled"), "the current head is merged", result)
    await subject.wait_until("it is merged", lambda: subject.forge.pull(stale.id), lambda got: got.state == "merged")
    (item,) = await subject.client.fetch([stale.id])
    await subject.wait_for_item(item, "its item has `is_merged`", lambda got: got.is_merged)


async def checks_name_their_commit(subject: Subject) -> None:
    pull = await subject.open_pull()
    checks = await subject.forge.checks(pull.head)
    expect(checks.commit == pull.head, f"the checks are those of {pull.head}", checks)


async def an_unprotected_branch_requires_no_check(subject: Subject) -> None:
    client: RequiredChecks = subject.require_protocol(RequiredChecks)
    required = await client.list_required_checks(await subject.forge.default_branch())
    expect(not required, "a branch without protection requires no check", required)


CHECKS: dict[str, Callable[[Subject], Awaitable[None]]] = {
    check.__name__: check
    for check in (
        a_branch_has_one_pull_request,
        a_draft_is_edited_and_marked_ready,
        a_review_and_its_threads_round_trip,
        only_the_expected_head_is_merged,
        checks_name_their_commit,
        an_unprotected_branch_requires_no_check,
    )
}


async def run(name: str, subject: Subject) -> Result:
    """Run one check, then close the pull requests that it opened."""
    return await conformance.run_check(name, CHECKS[name], subject)
