"""Queues the daily digest as a nudge. All times that were missed while the fleet was down get one digest.

The status issues record the last digest, so an instance that takes over neither skips nor repeats one.
"""

from msgspec.structs import replace

from runtime.api import Kind, Message, SettingsChanged, Tick, normalize_name
from runtime.domain.model.messages import PrefixChanged, StatusChanged
from runtime.domain.rules.digest import DigestSchedule, parse_schedule, select_last_time
from runtime.state.digest_log import DigestLog, DigestTimes

MAX_TIMER_DELAY = 600
"""Timers stop while a machine sleeps, so the clock is read again this often."""
FIRST_PERIOD = 86_400
"""The first digest's period begins this many seconds before its due time."""


class Digest(Kind):
    subscribes = (SettingsChanged, PrefixChanged)

    async def start(self) -> None:
        self._log = DigestLog(self.context.storage.open_values)
        self.context.cell.ref.tell(Tick())

    async def receive(self, message: Message) -> None:
        context, times, now = self.context, self._log.get_times(), self.context.now()
        if (schedule := parse_schedule(context.settings.nudge.digest)) is None:
            return self._log.store_times(DigestTimes(sent_at=times.sent_at))
        # One prefix decides, so that two instances which divide the prefixes between them do not both send.
        prefix = next((prefix for prefix in context.settings.agents if prefix in context.leadership.roles), None)
        if prefix and (recorded_at := self._read_recorded_time(now)) > times.reported_until:
            times = DigestTimes(cursor=recorded_at, reported_until=recorded_at, sent_at=recorded_at)
        self._log.store_times(times := replace(times, cursor=min(times.cursor or now, now)))  # clocks may be set back
        if prefix and context.leadership.is_owner(prefix) and schedule.get_next_time(times.cursor) <= now:
            self._log.store_times(await self._queue_digest(schedule, times, now))
            context.bus.publish(StatusChanged(normalize_name(prefix)))
        context.after(min(max(schedule.get_next_time(now) - context.now(), 0) + 0.001, MAX_TIMER_DELAY), Tick())

    def _read_recorded_time(self, now: float) -> float:
        cycles = map(self.context.tracking.get_last_cycle, self.context.settings.agents)
        handovers = (cycle.status.handover for cycle in cycles if cycle and cycle.status)
        return select_last_time((handover.digest_at for handover in handovers if handover), now)

    async def _queue_digest(self, schedule: DigestSchedule, times: DigestTimes, now: float) -> DigestTimes:
        """Return the new times. They are committed with the nudge, so a crash neither repeats nor loses a digest."""
        context = self.context
        if times.sent_at and schedule.is_same_day(times.sent_at, now):
            return replace(times, cursor=now)
        since = times.reported_until or schedule.get_next_time(times.cursor) - FIRST_PERIOD
        assert context.build_digest is not None
        if nudge := await context.build_digest(min(since, now), now, schedule.zone_name):
            context.nudges.add_nudge(nudge)
        return DigestTimes(cursor=now, reported_until=now, sent_at=now if nudge else times.sent_at)
