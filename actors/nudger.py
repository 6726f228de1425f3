"""Tells a person, outside the tracker, that the fleet is waiting for them."""

from msgspec.structs import replace

from runtime.api import Kind, Message, Nudge, Tick, mask_secrets, truncate_text, truncate_to_line
from runtime.domain.model.messages import NudgesQueued
from runtime.domain.rules import escalation
from runtime.domain.text.chat_markup import neutralize_markup
from runtime.telemetry.nudges import send_nudge

FIRST_RETRY = 2
MAX_OPTIONAL_ATTEMPTS = 3


class Nudger(Kind):
    subscribes = (NudgesQueued,)

    async def start(self) -> None:
        self.context.cell.ref.tell(Tick())

    async def receive(self, message: Message) -> None:
        context, nudges = self.context, self.context.nudges
        for nudge in nudges:
            job = context.jobs.get_job(nudge.item)
            if nudge.item and not (job and job.claim.question_key):
                nudges.remove_nudge(nudge.key)
            elif nudge.due <= context.now():
                await self._send_nudge(nudge)
        if due := [nudge.due for nudge in nudges]:
            self.context.after(max(min(due) - context.now(), 0) + 0.001, Tick())

    async def _send_nudge(self, nudge: Nudge) -> None:
        context, settings = self.context, self.context.settings
        title = truncate_to_line(mask_secrets(nudge.title, settings.secrets), 200)
        body = truncate_text(mask_secrets(nudge.body, settings.secrets), 3000)
        await context.storage.flush()
        if not settings.nudge.urls:
            self.context.log.warning(f"Needs you: {title}\n{body}")
        elif error := await send_nudge(settings.nudge.urls, neutralize_markup(title), neutralize_markup(body)):
            tries = nudge.attempt_count + 1
            self.context.log.warning(f"A nudge could not be delivered (try {tries}): {title}. {error}")
            if nudge.is_required or tries < MAX_OPTIONAL_ATTEMPTS:
                policy = escalation.build_retry_policy(FIRST_RETRY)
                due = context.now() + policy.compute_delay(tries, context.random.random())
                context.nudges.add_nudge(replace(nudge, attempt_count=tries, due=due))
                return
        context.nudges.remove_nudge(nudge.key)
