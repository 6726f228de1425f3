"""Scripted reviewers of the pull requests that a fleet may merge: people, agents and outsiders, and CI."""

from collections.abc import Callable

import anyio

from runtime.domain.model.pulls import Pull
from runtime.domain.model.records import Record
from runtime.domain.text import signature
from runtime.testing.simulation.board import OUTSIDER
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.events import Intervened

CHECK = "tests"
COLLEAGUE = "colleague"
"""A second person with write access."""


class Reviewer:
    """Reviews one item's pull requests. Its generator is its own, so it changes no other participant's draws."""

    def __init__(self, environment: Environment, item_id: str) -> None:
        self._environment, self._item_id = environment, item_id
        self._random = environment.create_random(f"reviewer {item_id}")

    async def review_pull(self, pull: Pull) -> None:
        """Approve the green head of `pull`. An irregular reviewer approves in vain, or then ends a condition."""
        forge, random, scenario = self._environment.get_board(pull.id), self._random, self._environment.scenario
        is_irregular = random.random() < scenario.irregularity
        if pull.is_merge_scheduled and not is_irregular:
            self._environment.trace_event("queue", f"merges #{pull.id}")
            forge.merge(pull.id)
            return
        forge.set_check(pull.head, CHECK, "success")
        if is_irregular and random.random() < 0.4:
            self._approve_as_non_person(pull)
            return
        requesters = {
            each.author for each in forge.reviews(pull.id) if each.verdict and each.verdict.state != "approved"
        }
        for person in sorted({forge.person, *requesters}):
            forge.approve(pull.id, by=person)
        if is_irregular:
            await anyio.sleep(random.choice([0, random.uniform(0, 30)]))
            if (pull := forge.pull(pull.id)).state == "open":
                self._end_condition(pull)

    def _approve_as_non_person(self, pull: Pull) -> None:
        environment, forge = self._environment, self._environment.get_board(pull.id)
        record = Record(key=environment.create_tag("review-"))
        marked = signature.sign_post("", "critic", record, hidden=True, max_length=1000)
        approvals = [(marked, forge.person), ("", OUTSIDER), *(("", account) for account in forge.agent_accounts)]
        body, account = self._random.choice(approvals)
        forge.approve(pull.id, body, by=account)

    def _end_condition(self, pull: Pull) -> None:
        environment, forge = self._environment, self._environment.get_board(pull.id)

        def dismiss_approvals() -> None:
            for review in forge.reviews(pull.id):
                if review.verdict and review.verdict.state == "approved":
                    forge.dismiss_review(pull.id, review.id)

        def push_commit() -> None:
            forge.set_check(forge.push(pull.branch), CHECK, "success")

        actions: dict[str, Callable[[], object]] = {
            "pushes to": push_commit,
            "dismisses the approvals of": dismiss_approvals,
            "requests changes to": lambda: forge.request_changes(
                pull.id, by=self._random.choice([forge.person, COLLEAGUE])
            ),
            "holds": lambda: forge.label(pull.id, forge.labels.hold, by=forge.person),
            "fails the check of": lambda: forge.set_check(pull.head, CHECK, "failure"),
            "cancels the check of": lambda: forge.set_check(pull.head, CHECK, "cancelled"),
            "outdates": lambda: forge.set_behind(pull.id),
        }
        action = self._random.choice([*actions, "pushes to", "pushes to"])
        environment.trace_event("", f"{action} #{pull.id}")
        if action in ("requests changes to", "fails the check of"):
            environment.publish_event(Intervened(self._item_id, "asked for more"))
        actions[action]()
