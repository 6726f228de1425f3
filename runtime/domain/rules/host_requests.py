"""An agent's request for a host: which hosts it may ask for, the question, and which replies approve it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from runtime.domain.model.mirror import Note
from runtime.domain.model.records import Question
from runtime.domain.rules.approvals import is_plain_approval
from runtime.domain.rules.hosts import WEB_PORTS, HostPattern, classify_host, is_allowed, parse_host_pattern
from runtime.domain.text.formatting import format_code_block, truncate_to_line

FLOOR = ("outward-facing",)


def parse_requested_host(text: str) -> HostPattern:
    """Parse the `host` argument of `request_host`. Raise `ValueError` with the cause and the remedy."""
    if "*" in text:
        raise ValueError("it has a wildcard. Request each host by its full name")
    try:
        return parse_host_pattern(text)
    except ValueError as error:
        raise ValueError(f"{error}. Give HOST or HOST:PORT, such as docs.example.org") from None


def find_refusal_reason(requested: HostPattern) -> str | None:
    """Return why no approval can allow `requested`, with the remedy, or None if one can."""
    match classify_host(requested.host):
        case None | "routable":
            return None
        case "loopback":
            return (
                "it is a loopback address. A server that you start yourself needs no approval. For a service on the "
                "fleet's machine, use `ask` to have the operator add its HOST:PORT to `allow_hosts`"
            )
        case address_class:
            return f"it is a {address_class} address, to which the gateway never connects. Work without it"


def is_covered(requested: HostPattern, patterns: Sequence[HostPattern]) -> bool:
    """Return True if `patterns` allow every port of `requested`."""
    ports = WEB_PORTS if requested.port is None else (requested.port,)
    return all(is_allowed(requested.host, port, patterns) for port in ports)


def build_question(requested: HostPattern, reason: str) -> Question:
    """`reason` is the agent's text, so it is quoted in a code block. The first option is the approval."""
    text = (
        f"May I connect to `{requested}`? I could then send it any data, including this repository's code. "
        f"My reason:\n\n{format_code_block(truncate_to_line(reason, 1000))}"
    )
    options = (f"Allow {requested} for this item", "Do not allow it")
    return Question(text=text, options=options, floor=FLOOR, host=str(requested))


def parse_reason(question: Question) -> str:
    """Return the `reason` from which `build_question` made `question`: the one line of its code block."""
    return "".join(question.text.split("\n")[-2:-1])


def is_approval(reply: str, question: Question, own_names: Iterable[str] = ()) -> bool:
    """Return True if the whole of `reply` approves the host of `question`. See `is_plain_approval`."""
    if question.host is None:
        return False
    option = question.options[0] if question.options else ""
    return is_plain_approval(reply, option, ("allow", "allow it", f"allow {question.host}"), own_names)


def list_approved_hosts(notes: Iterable[Note], job_hosts: Iterable[str]) -> list[HostPattern]:
    """Return the hosts whose approval a trusted fleet has recorded in `notes`, and `job_hosts`."""
    records = (note.record for note in notes if note.source == "agent")
    patterns = []
    for host in (*(record.approved_host for record in records if record and record.approved_host), *job_hosts):
        with suppress(ValueError):  # a person has edited the record
            patterns.append(parse_requested_host(host))
    return patterns
