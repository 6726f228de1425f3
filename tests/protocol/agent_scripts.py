"""Turns for scripted agents, and conditions on the board for `harness.until`."""

from runtime.domain.errors import AgentError
from runtime.domain.text import signature

QUESTION = {"question": "Which queue should the importer use?", "options": ["Redis", "RabbitMQ"]}


async def finish_turn(turn):
    await turn.finish()


async def work_long(turn):
    await turn.work(3000)
    await turn.finish()


async def edit_file(turn):
    turn.files[f"file{len(turn.files)}.txt"] = "text"
    await turn.finish()


async def ask_person(turn):
    if (await turn.call("ask", **QUESTION))["status"] == "answered":
        await turn.finish()


def fail_with(message):
    async def run_turn(turn):
        raise AgentError(message)

    return run_turn


def call_tool(name, /, **arguments):
    """Return a turn that calls the tool `name`, then finishes."""

    async def run_turn(turn):
        await turn.call(name, **arguments)
        await turn.finish()

    return run_turn


def list_claims(harness, item):
    records = (signature.parse_post(comment.body).record for comment in harness.said(item))
    return [record.claim for record in records if record and record.claim]


def list_summaries(harness, item, containing="Finished"):
    """Return the texts with `containing` among the comments on `item`, its pull requests and their comments."""
    board = harness.board
    pulls = [board.item(pull.id) for pull in board.pulls.values() if f'/{item}"' in pull.body]
    comments = [comment for each in (item, *(pull.id for pull in pulls)) for comment in board.comments(each)]
    return [post.body for post in (*pulls, *comments) if containing in post.body]


def are_done(harness, *items):
    return lambda: not any(harness.board.item(item).open or harness.board.item(item).labels for item in items)


def has_label(harness, item, label):
    return lambda: harness.board.item(item).has(label)


def has_running_turns(harness, item=""):
    return lambda: [turn for turn in harness.script.prompts(item) if turn.running]


def create_announcement(harness, title, priority, body=""):
    return harness.board.create(title, body, ["Automation Tracking", f"Priority/{priority}"]).id


def create_blocker(harness, body=""):
    return create_announcement(harness, "[OPS] Announce: CI is down", "CI-Blocker", body)


def record_nudges(fleet):
    """Return a list that receives the title of each later nudge."""
    titles, put = [], fleet.store.nudges.put
    fleet.store.nudges.put = lambda key, nudge: (titles.append(nudge.title), put(key, nudge))
    return titles


def open_person_pull(harness, branch="topic", by="alice", **fields):
    """Return the id of a new pull request that adds `parser.py`."""
    harness.script.remote[branch] = {"parser.py": "first = 1\nsecond = 2\n"}
    harness.board.push(branch)
    return harness.board.open_pull(branch, "Add a parser", "It parses.", by=by, **fields).id
