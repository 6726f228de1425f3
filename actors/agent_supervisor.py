"""One agent prefix: its status cycle, and, while this instance owns the prefix, its workers and repliers."""

import anyio

from runtime.agent.context import format_child_name, get_actor_kind
from runtime.api import JobChanged, Kind, Message, SettingsChanged, Tick
from runtime.domain.model.messages import ItemAssigned, PrefixChanged, ReplierIdle


class AgentSupervisor(Kind):
    scope = "agent"
    subscribes = (SettingsChanged,)

    async def start(self) -> None:
        context, mode = self.context, self.context.mode
        self._children = context.cell.children
        self._is_active = False
        context.subscribe(PrefixChanged, context.prefix)
        context.subscribe(ItemAssigned, context.prefix)
        context.subscribe(ReplierIdle, context.prefix)
        if mode.terminal:
            context.leadership.set_role(context.prefix, "owner")
        else:
            context.spawn("status-cycle")
        context.cell.ref.tell(PrefixChanged(context.prefix))

    async def receive(self, message: Message) -> None:
        is_owner = self.context.leadership.is_owner(self.context.prefix) and not self.context.mode.dry_run
        if is_owner and not self._is_active:
            self._is_active = True
            await self._start_children()
        elif self._is_active and not is_owner:
            self._is_active = False
            async with anyio.create_task_group() as stops:
                for name, child in list(self._children.refs.items()):
                    if get_actor_kind(child) != "status-cycle":
                        stops.start_soon(self._children.stop, name)
        elif is_owner and isinstance(message, SettingsChanged):
            self._reconcile_scheduler()
        elif isinstance(message, ReplierIdle):
            await self._children.stop(format_child_name("replier", message.key))
            if is_owner:
                await self._reconcile_replier(message.key)
        elif is_owner and isinstance(message, ItemAssigned):
            await (self._reconcile_replier(message.key) if message.reply else self._start_worker(message.key))
        if not self._is_active:
            self._release_jobs()

    def _release_jobs(self) -> None:
        """On standby no worker renews the prefix's claims, so this fleet's other agents may take their items over."""
        context, prefix = self.context, self.context.prefix
        if context.leadership.is_standby(prefix) and not context.leadership.is_dormant(prefix):
            context.leadership.mark_dormant(prefix)
            for job in context.jobs:
                if job.prefix == prefix:
                    context.publish(JobChanged(job.key))

    async def _start_children(self) -> None:
        prefix = self.context.prefix
        for job in self.context.jobs:
            if job.prefix == prefix:
                await self._start_worker(job.key)
        if self.context.mode.terminal:
            return
        for key in dict.fromkeys(pending.key for pending in self.context.comments):
            await self._reconcile_replier(key)
        self._reconcile_scheduler()
        self.context.spawn_plugins("agent")

    def _reconcile_scheduler(self) -> None:
        if self.context.agent.schedule and "scheduler" not in self._children.refs:
            self.context.spawn("scheduler")

    async def _start_worker(self, key: str) -> None:
        """An earlier worker on the item may still be removing its workspace, so it is stopped first."""
        await self._children.stop(format_child_name("replier", key))
        await self._children.stop(format_child_name("worker", key))
        if (job := self.context.jobs.get_job(key)) and job.prefix == self.context.prefix:
            self.context.spawn("worker", key, key=key)

    async def _reconcile_replier(self, key: str) -> None:
        prefix, job = self.context.prefix, self.context.jobs.get_job(key)
        is_needed = bool(self.context.boards.list_pending_comments(key, prefix)) and not (job and job.prefix == prefix)
        replier = self._children.refs.get(format_child_name("replier", key))
        if replier:
            replier.tell(Tick())  # it publishes `ReplierIdle` once no comment is pending
        elif is_needed and not self.context.mode.terminal:
            self.context.spawn("replier", key, key=key)
