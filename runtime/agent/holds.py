"""Places and detects the fleet's holds. The rules are in `runtime.domain.rules.holds`."""

from runtime.agent.services import Services
from runtime.domain.model.items import Change
from runtime.domain.model.jobs import Job
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.preconditions import Guard
from runtime.domain.model.records import Record
from runtime.domain.rules import holds
from runtime.domain.text import wording


def apply_hold(
    services: Services, guard: Guard, reason: str, text: str, *, key: str, label_key: str, answers: tuple[str, ...] = ()
) -> None:
    """Label the item of `guard`, post `text` under the write key `key`, and nudge the operator with `reason`."""
    (board, item_id), prefix = services.boards.locate_item(guard.key), guard.prefix
    board.update(prefix, item_id, Change(add_labels=(board.labels.hold,)), label_key, guard=guard)
    record = Record(key=key, notice=True, answers=answers, usage=services.budgets.build_usage(guard.key, is_hold=True))
    board.say(prefix, item_id, text, record, key=key, guard=guard)
    if item := board.mirror.item(item_id):
        title, body = wording.format_nudge(item, services.settings.agents[prefix].handle, "is on hold", reason)
        services.nudges.add_nudge(Nudge(key=key, title=title, body=body))


def is_hold_unlabelled(services: Services, job: Job) -> bool:
    """Return True if the fleet holds `job`, and the hold label is absent although no person removed it."""
    if job.phase != "held" or services.boards.is_held(job.key):
        return False
    agent, spend = services.settings.agents.get(job.prefix), services.budgets.get_item_spend(job.key)
    is_refused = bool(services.boards[job.tracker].writes.get_failure(job.claim.hold_key))
    return holds.is_held_without_label(job, spend, agent.limits if agent else None, is_label_refused=is_refused)
