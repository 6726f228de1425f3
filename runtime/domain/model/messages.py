"""The messages between actors. Most are notifications: they merge, and the receiver reads the current state."""

from collections.abc import Hashable

from runtime.kernel import Message


class Notification(Message, frozen=True):
    """Reports that something changed."""

    merges = True


class TopicNotification(Notification, frozen=True):
    """Reports that the thing called `name` changed. `name` is the topic."""

    name: str

    def topic(self) -> Hashable:
        return self.name


class Tick(TopicNotification, frozen=True):
    """For an actor's own timers."""

    name: str = ""


class ItemChanged(TopicNotification, frozen=True):
    """An item or its comments changed. `name` is the item key."""


class ItemHeld(TopicNotification, frozen=True):
    """The hold label was added. `name` is the item key."""

    urgent = True


class ItemReplaced(TopicNotification, frozen=True):
    """Another item has taken this item key."""

    urgent = True


class RetryRequested(TopicNotification, frozen=True):
    """The operator has ended an item's backoff, by item key."""


class PollRequested(TopicNotification, frozen=True):
    """Poll the tracker `name` now."""


class PullPollRequested(TopicNotification, frozen=True):
    """Poll the pull request of the job on the item key `name` now."""


class RepositoriesChanged(TopicNotification, frozen=True):
    """A repository of the tracker `name` was added, renamed or removed, or can or cannot be worked in any more."""


class CiReadRequested(TopicNotification, frozen=True):
    """Read the default branch's checks now, in the repository of the job on the item key `name`."""


class TrackerReachable(TopicNotification, frozen=True):
    """A tracker has been read: for the first time in this process, or after an outage."""


class CommentsArrived(Notification, frozen=True):
    """The inbox has entries."""


class SessionEventsArrived(TopicNotification, frozen=True):
    """The session inbox of the tracker `name` has events."""

    urgent = True


class CommentsResolved(TopicNotification, frozen=True):
    """Comments were answered or deleted, by item key."""


class PendingChanged(TopicNotification, frozen=True):
    """The pending comments of the item `name` changed."""


class WritesQueued(TopicNotification, frozen=True):
    """The outbox of the tracker `name` has new writes."""


class TrackingChanged(TopicNotification, frozen=True):
    """An announcement on the tracker `name` was opened, edited or closed."""


class StatusChanged(TopicNotification, frozen=True):
    """A status issue changed. `name` is its prefix in lower case."""


class AnnouncementsChanged(Notification, frozen=True):
    """The set of open announcements changed."""


class BlockersChanged(Notification, frozen=True):
    """A condition that suspends work changed: a CI-Blocker, a daily budget, or a pause."""

    urgent = True


class PrefixChanged(TopicNotification, frozen=True):
    """This instance gained or lost a prefix."""


class JobChanged(TopicNotification, frozen=True):
    """A claimed item entered another phase or ended, by item key."""


class ExecutorChanged(TopicNotification, frozen=True):
    """The executor `name` was paused or resumed."""


class SettingsChanged(Notification, frozen=True):
    """The fleet file was loaded again."""


class NudgesQueued(Notification, frozen=True):
    pass


class ItemAssigned(Message, frozen=True):
    """The dispatcher gives an agent an item to claim, or to reply on."""

    prefix: str
    key: str
    reply: bool = False

    def topic(self) -> Hashable:
        return self.prefix


class ReplierIdle(Message, frozen=True):
    """A replier has nothing left to reply to."""

    prefix: str
    key: str

    def topic(self) -> Hashable:
        return self.prefix


class SlotRequested(TopicNotification, frozen=True):
    """The latest request for the slot `name`. A `ticket` of 0 releases it."""

    prefix: str
    ticket: int
    key: str = ""
    reply: bool = False
    is_held: bool = False
    """The sender already holds the slot. It is set in reply to `SlotsReset`."""


class SlotsReset(Notification, frozen=True):
    """The dispatcher restarted, so every slot holder and requester must repeat its request."""


class SlotGranted(TopicNotification, frozen=True):
    ticket: int


class RunEnded(Message, frozen=True):
    prefix: str
    key: str
    outcome: str
