"""Helpers for the tests that run a fleet process."""

import json
from collections import Counter

import psutil

from runtime.domain.text import signature

LOCAL_TRACKER = {"kind": "local"}
SHORT_BACKOFF = {"retry_backoff": "200ms"}


def write_board_item(fleet, number, title="A task", labels="agent/ready"):
    """Write an item to the fleet's local board, and return its path."""
    path = fleet.directory / "board" / f"BOARD-{number}.md"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"---\nstatus: Todo\nlabels: [{labels}]\n---\n# {title}\n")
    return path


def read_front_matter(path):
    return path.read_text().split("---")[1]


def is_done(path):
    return "status: Done" in read_front_matter(path)


def get_branch_name(number):
    return f"boardmate/main-{number}"


def list_records(repo, number):
    parsed = (signature.parse_post(text).record for text in repo.list_comments(number))
    return [record for record in parsed if record]


def list_summaries(repo, number):
    """Return a record for each summary: a comment on the item or its pull request, or the latter's description."""
    records = [record for record in list_records(repo, number) if record.delivered]
    descriptions = {record.delivered.pull: record for record in records if record.claim}
    replies = [record for pull in descriptions if pull for record in list_records(repo, pull) if record.delivered]
    return [*descriptions.values(), *(record for record in records if not record.claim), *replies]


def list_posts(repo, number, containing):
    """Return the texts with `containing` among the item's comments, and its pull requests and their comments."""
    pulls = [pull for pull in repo.list_pulls("all") if pull["head"]["label"] == get_branch_name(number)]
    texts = [text for each in (number, *(pull["number"] for pull in pulls)) for text in repo.list_comments(each)]
    return [text for text in (*texts, *(pull["body"] for pull in pulls)) if containing in text]


def list_duplicate_keys(repo, number):
    """Return the keys of the comments that were posted more than once."""
    return [key for key, count in Counter(record.key for record in list_records(repo, number)).items() if count > 1]


def list_log_events(fleet, level):
    lines = (
        json.loads(line) for line in fleet.read_output().splitlines() if line.startswith("{") and line.endswith("}")
    )
    return [line["event"] for line in lines if line["level"] == level]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
