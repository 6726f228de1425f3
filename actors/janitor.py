"""Deletes old runs, transcripts, decisions and closed items, so that the state directory does not keep growing."""

from runtime.api import Kind, Message, Tick
from runtime.state import transcripts

PRUNE_INTERVAL = 3600


class Janitor(Kind):
    async def start(self) -> None:
        self.context.after(min(300, self.context.settings.keep), Tick())

    async def receive(self, message: Message) -> None:
        context, keep = self.context, self.context.settings.keep
        self.context.after(min(PRUNE_INTERVAL, keep), Tick())
        before = context.now() - keep
        for run in await context.history.prune_history(before):
            if context.transcripts:
                transcripts.get_path(context.transcripts, run.id).unlink(missing_ok=True)
        context.budgets.prune_days(before)
        context.boards.prune_failed_writes(before)
        for board in context.boards:
            await board.mirror_writer.prune_items(board.clock.now() - keep)
