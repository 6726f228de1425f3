"""The decision log, which `boardmate why` reads."""

from msgspec import Struct


class Decision(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A line of the decision log."""

    at: float
    key: str = ""
    prefix: str = ""
    what: str
    why: str
