"""The root of the tree. Children start in this order and stop in the reverse, so the outbox outlives its writers."""

import anyio
from msgspec.structs import replace

from runtime.agent import startup
from runtime.agent.context import format_child_name
from runtime.api import (
    AgentSessions,
    Kind,
    Message,
    Restart,
    Run,
    SettingsChanged,
    SettingsError,
    Tick,
    TrackerReachable,
)

REPO_RETRY_INTERVAL = 5


class FleetSupervisor(Kind):
    restart = Restart(limit=3)
    subscribes = (SettingsChanged, TrackerReachable)

    async def start(self) -> None:
        context, mode = self.context, self.context.mode
        self._started_trackers: set[str] = set()
        self._trackers_with_plugins: set[str] = set()
        if context.serve_http:
            await context.spawn("web-server").wait_until_started()
        await context.spawn("comment-router").wait_until_started()
        # Blockers and holds are read before anything is sent or dispatched. A tracker that is slow joins later.
        pollers = [context.spawn("inbox-poller", tracker, tracker=tracker) for tracker in context.settings.trackers]
        with anyio.move_on_after(startup.STEP_TIMEOUT):
            for poller in pollers:
                await poller.wait_until_started()
        for tracker in context.settings.trackers:
            await context.spawn("outbox", tracker, tracker=tracker).wait_until_started()
        await self._start_synced_trackers()
        await context.spawn("dispatcher").wait_until_started()
        await self._reconcile_agents()
        if not mode.dry_run:
            context.spawn("nudger")
        if not (mode.dry_run or mode.terminal):
            context.spawn("watchdog")
            context.spawn("janitor")
            context.spawn("digest")
        for name in sorted(context.unchecked_repos):
            context.background(self._retry_repo_check, name)
        await self.receive(Tick())

    async def receive(self, message: Message) -> None:
        await self._start_synced_trackers()
        await self._reconcile_agents()
        if not self.context.mode.terminal:
            self._start_plugins()
        if not startup.list_missing_dependencies(self.context):
            self.context.ready.set()

    async def _start_synced_trackers(self) -> None:
        """Start the actors that use a mirror, for each tracker whose first sync has finished."""
        context = self.context
        while synced := [b.name for b in context.boards if b.is_synced and b.name not in self._started_trackers]:
            for tracker in synced:
                await context.spawn("announcement-reader", tracker, tracker=tracker).wait_until_started()
            if not context.mode.terminal:  # its start reads the default branches, which must precede any claim
                await context.cell.children.stop("ci-watch")
                await context.spawn("ci-watch").wait_until_started()
            self._started_trackers.update(synced)
        for tracker in sorted(() if context.mode.dry_run or context.mode.terminal else self._started_trackers):
            is_running = format_child_name("session-reporter", tracker) in context.cell.children.refs
            if not is_running and isinstance(context.boards[tracker].client, AgentSessions):
                context.spawn("session-reporter", tracker, tracker=tracker)

    def _start_plugins(self) -> None:
        """A plugin starts once its board has been read. In the fleet's scope, that is the first tracker."""
        for index, tracker in enumerate(self.context.settings.trackers):
            if tracker in self._started_trackers - self._trackers_with_plugins:
                self._trackers_with_plugins.add(tracker)
                if index == 0:
                    self.context.spawn_plugins("fleet")
                self.context.spawn_plugins("tracker", tracker)

    async def _retry_repo_check(self, name: str) -> None:
        while name in self.context.unchecked_repos:
            await anyio.sleep(REPO_RETRY_INTERVAL)
            try:
                await startup.check_repo(self.context, name)
            except SettingsError as error:
                startup.record_repo_problem(self.context, name, str(error))
        self.context.cell.ref.tell(Tick())

    async def _reconcile_agents(self) -> None:
        """Keep one child for each agent of the fleet file whose trackers and repository have been read."""
        context = self.context
        for prefix in list(context.leadership.departures):
            if prefix in context.leadership.departures and not self._is_busy(prefix):
                await self._stop_agent(prefix)
        for prefix, agent in context.settings.agents.items():
            is_running = format_child_name("agent-supervisor", prefix) in context.cell.children.refs
            if not (is_running or startup.list_missing_dependencies(context, agent)):
                await self._start_synced_trackers()  # one may have been read during this loop
                supervisor = context.spawn("agent-supervisor", prefix, tracker=agent.tracker, prefix=prefix)
                await supervisor.wait_until_started()
        if context.leadership.departures:
            context.after(1, Tick())

    def _is_busy(self, prefix: str) -> bool:
        context = self.context
        jobs = [job for job in context.jobs if job.prefix == prefix and context.leadership.is_owner(prefix)]
        if any(
            job.phase in ("working", "publishing") or (job.phase == "offered" and job.claim.comment_key) for job in jobs
        ):
            return True
        return any(isinstance(run, Run) and run.agent.prefix == prefix for run in context.runs.values())

    async def _stop_agent(self, prefix: str) -> None:
        context = self.context
        await self.context.cell.children.stop(format_child_name("agent-supervisor", prefix))
        departures = dict(context.leadership.departures)
        context.leadership.release_prefix(prefix)
        if prefix in departures:  # a later reload may have cancelled the departure
            agents = context.settings.agents | {prefix: departures[prefix]}
            remaining = {name: agent for name, agent in agents.items() if agent}
            context.boards.settings = replace(context.settings, agents=remaining)
            context.remove_orphaned_work()
            context.log_decision("off duty", "the fleet file changed, and its running work has ended", prefix=prefix)
            self.context.publish(SettingsChanged())
