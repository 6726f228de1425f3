"""One agent works on the items of several repositories, each in its own."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.app.gauges import Gauges
from runtime.app.reload import apply_settings
from runtime.control import items, offline_fleet, overview, requests, tracking
from runtime.domain.errors import BoardmateError, NotFound, PushForbidden, RepositoryUnavailable
from runtime.domain.model.records import Claim, Delivered, Record
from runtime.domain.model.repositories import get_repository_id, split_item_id
from runtime.domain.text import signature
from runtime.testing import harness as harness_module
from runtime.testing import scripted
from runtime.testing.harness import virtual
from runtime.testing.memory import ForgeClient, TrackerClient
from runtime.testing.memory_board import MemoryBoard
from runtime.tracker.connect import build_connection
from runtime.web.report_gauges import ReportGauges
from tests.protocol.agent_scripts import (
    are_done,
    edit_file,
    finish_turn,
    has_label,
    has_running_turns,
    record_nudges,
    work_long,
)
from tests.protocol.pulls import explain
from tests.support.past_results import add_result

ALL_REPOSITORIES = '[repos.all]\nforge = "main"\n'
SITE_TABLE = '[repos.site]\nforge = "main"\nurl = "https://git.example.org/acme/site.git"\n'
BLOCKER_LABELS = ["Automation Tracking", "Priority/CI-Blocker"]
HOLD = "needs feedback"
APP, SITE, DOCS = "", "101", "102"


@pytest.fixture
def specs(monkeypatch):
    """Collects the specification of each workspace that is opened."""
    opened, open_workspace = [], scripted._WorkspaceSource.open

    async def record_spec(source, spec):
        opened.append(spec)
        return await open_workspace(source, spec)

    monkeypatch.setattr(scripted._WorkspaceSource, "open", record_spec)
    return opened


def add_repositories(harness, *private):
    for name in ("app", "site", "docs"):
        harness.board.add_repository(name, is_private=name in private)


async def start_organisation(harness, settings=ALL_REPOSITORIES, private=(), **options):
    add_repositories(harness, *private)
    return await harness.start('trackers.main.poll_interval = "20s"\n' + settings, **options)


def list_blockers(harness):
    return harness.board.find("] Announce: CI is failing", open=True)


def list_problems(member):
    view = overview.get_overview(member.fleet, requests.GetOverview())
    return {problem.subject: problem.message for problem in view.needs.problems}


def record_repository_ids(monkeypatch, client_class, verb):
    """Return a list that receives the repository of each later call of `verb`."""
    repository_ids, original = [], getattr(client_class, verb)

    async def record_call(client, *arguments, **options):
        repository_ids.append(client.repository_id)
        return await original(client, *arguments, **options)

    monkeypatch.setattr(client_class, verb, record_call)
    return repository_ids


@virtual
async def test_each_item_gets_a_pull_request_in_its_own_repository(harness, specs):
    harness.script.plan("*", edit_file)
    await start_organisation(harness)
    offered = [harness.offer(repository_id=repository_id) for repository_id in (APP, SITE)]
    await harness.until(lambda: len(harness.board.pulls) == 2)
    for item, name in zip(offered, ("app", "site"), strict=True):
        number, repository_id = split_item_id(item)
        pull = harness.board.find_pull(f"boardmate/main-{number}")
        assert get_repository_id(pull.id) == repository_id
        assert pull.body.startswith(f"For #{number}.")
        (spec,) = [spec for spec in specs if spec.name == f"main/{item}"]
        assert spec.repo.url == f"https://git.example.org/acme/{name}.git"
        assert spec.policy.references == (f"#{number}", f"acme/{name}#{number}", f"memory:{item}")
    assert len(harness.board.find("Status:")) == 1


@virtual
async def test_agent_with_a_url_takes_and_answers_only_its_repository(harness):
    member = await start_organisation(harness, SITE_TABLE)
    own, other = harness.offer(repository_id=SITE), harness.offer(repository_id=DOCS)
    harness.board.say(other, "/imp what do you think?")
    await harness.until(are_done(harness, own))
    await anyio.sleep(60)
    assert [turn.item for turn in harness.script.turns] == [harness.board.item(own).identifier]
    assert explain(member, other) == "No agent takes it: it is not in the repository of repos.site."


@pytest.mark.parametrize(
    ("home", "body", "stopped"),
    [
        (SITE, "", {SITE}),
        (SITE, "Repo: Docs", {DOCS}),
        (SITE, "Repo: mistyped", {SITE}),
        (APP, "Repo: acme/site", {SITE}),
        (APP, "Repo: app", {APP}),
        (APP, "", {APP, SITE, DOCS}),
    ],
)
@virtual
async def test_blocker_stops_only_its_repositories(harness, home, body, stopped):
    member = await start_organisation(harness, "concurrency = 1\n" + ALL_REPOSITORIES)
    blocker = harness.board.create("CI is down", body, BLOCKER_LABELS, repository_id=home)
    waiting = [harness.offer(repository_id=each) for each in sorted(stopped) * 2]
    free = [harness.offer(repository_id=each) for each in sorted({APP, SITE, DOCS} - stopped)]
    await anyio.sleep(60)
    assert are_done(harness, *free)()
    assert not any(map(harness.said, waiting))
    assert f"the CI-Blocker {blocker.identifier} is open" in explain(member, waiting[0])
    (agent,) = overview.get_overview(member.fleet, requests.GetOverview()).agents
    assert bool(agent.obstacle) == (not free)
    samples = [sample for family in Gauges(member.fleet).collect() for sample in family.samples]
    assert [sample.value for sample in samples if sample.name == "boardmate_agent_blocked"] == [not free]
    assert sum(sample.name == "boardmate_repository_blocked" for sample in samples) == bool(free)
    harness.board.close(blocker.id)
    await harness.until(are_done(harness, *waiting))


@virtual
async def test_stopped_items_add_no_cost_to_a_dispatch(harness, monkeypatch):
    member = await start_organisation(harness)
    harness.board.create("CI is down", "", BLOCKER_LABELS, repository_id=SITE)
    waiting = {harness.offer(repository_id=SITE) for _ in range(20)}
    await anyio.sleep(60)
    checked, get_reason = [], member.fleet.boards.get_blocker_reason

    def record_check(prefix, item=None, board=None):
        checked.append(item and item.id)
        return get_reason(prefix, item, board)

    monkeypatch.setattr(member.fleet.boards, "get_blocker_reason", record_check)
    await harness.until(are_done(harness, harness.offer(repository_id=DOCS)))
    assert checked and waiting.isdisjoint(checked)


@virtual
async def test_paused_remote_stops_only_its_repository_and_survives_a_rename(harness, monkeypatch):
    push, forbidden = scripted._Workspace.push, {SITE}

    async def refuse_push(workspace, is_allowed):
        if workspace._spec.repo.repository_id in forbidden:
            raise PushForbidden("You are not allowed to push to acme/site.")
        return await push(workspace, is_allowed)

    monkeypatch.setattr(scripted._Workspace, "push", refuse_push)
    harness.script.plan("*", edit_file)
    member = await start_organisation(harness, private=["site"])
    first = harness.offer(repository_id=SITE)
    (alarm,) = await harness.until(lambda: harness.board.find("is paused"))
    assert "site" not in alarm.title + alarm.body
    harness.board.edit_repository(SITE, name="web")
    second, other = harness.offer(repository_id=SITE), harness.offer(repository_id=DOCS)
    await harness.until(has_label(harness, other, "agent/review"))
    assert not harness.said(second)
    assert "repo acme/web" in list_problems(member)
    forbidden.clear()
    for item in (first, second):
        await harness.until(has_label(harness, item, "agent/review"), within=3600)


@virtual
async def test_work_in_an_unlisted_repository_waits_and_resumes(harness, monkeypatch):
    harness.script.plan("*", edit_file)
    member = await start_organisation(
        harness, 'concurrency = 1\ntrackers.main.sweep_interval = "5m"\n' + ALL_REPOSITORIES
    )
    nudges, board = record_nudges(member.fleet), harness.board
    in_review = harness.offer(repository_id=SITE)
    await harness.until(has_label(harness, in_review, "agent/review"))
    running = harness.offer(repository_id=SITE)
    harness.script.plan(board.item(running).identifier, work_long, finish_turn)
    await harness.until(has_running_turns(harness))
    offered = harness.offer(repository_id=SITE)
    await anyio.sleep(30)

    listed = board.repositories
    board.repositories = tuple(each for each in listed if each.id != SITE)
    await harness.until(lambda: not has_running_turns(harness)(), within=25)
    hidden_items = {key: board.items.pop(key) for key in list(board.items) if get_repository_id(key) == SITE}
    hidden_pulls, board.pulls = board.pulls, {}
    await anyio.sleep(1500)  # longer than the lease
    await harness.until(has_label(harness, harness.offer(repository_id=DOCS), "agent/review"))
    for item in (in_review, running, offered):
        assert "the repository acme/site is skipped, as the tracker no longer lists it" in explain(member, item)
    assert "2 claimed items" in list_problems(member)["repository acme/site"]
    assert nudges.count("Check repository acme/site") == 1
    assert member.fleet.jobs.get_job(f"main/{running}").attempt.failed_count == 0

    board.items |= hidden_items
    board.pulls |= hidden_pulls
    board.repositories = listed
    await harness.until(are_done(harness, running))
    await harness.until(has_label(harness, offered, "agent/review"))
    assert member.fleet.jobs.get_job(f"main/{in_review}").phase == "review"
    assert not list(member.fleet.store.failed) and not list_problems(member)


@virtual
async def test_repository_that_refuses_writes_keeps_no_slot(harness, monkeypatch):
    comment, refusing = TrackerClient.comment, {SITE}

    async def refuse_comment(client, item_id, body, key):
        if get_repository_id(item_id) in refusing:
            raise RepositoryUnavailable("acme/site is archived.")
        return await comment(client, item_id, body, key)

    monkeypatch.setattr(TrackerClient, "comment", refuse_comment)
    member = await start_organisation(harness, "concurrency = 1\n" + ALL_REPOSITORIES)
    waiting = [harness.offer(repository_id=SITE) for _ in range(2)]
    await harness.until(are_done(harness, harness.offer(repository_id=DOCS)), within=60)
    assert "refuses writes (acme/site is archived)" in explain(member, waiting[1])
    refusing.clear()
    await harness.until(are_done(harness, *waiting))


@pytest.mark.parametrize(("private", "home"), [((), APP), (("site",), SITE)])
@virtual
async def test_red_repository_is_read_before_its_first_claim(harness, monkeypatch, private, home):
    read_ids, board = record_repository_ids(monkeypatch, ForgeClient, "checks"), harness.board
    board.set_check(f"main@{SITE}", "tests", "failure", log="primrose")
    harness.script.plan("*", work_long)
    await start_organisation(harness, private=private)
    await anyio.sleep(300)
    assert read_ids == []

    item = harness.offer(repository_id=SITE)
    (fix,) = await harness.until(lambda: board.find("Fix: "))
    (blocker,) = list_blockers(harness)
    assert (get_repository_id(blocker.id), get_repository_id(fix.id)) == (home, SITE)
    assert f"because of {'' if home else 'acme/app'}#{split_item_id(blocker.id)[0]}." in fix.body
    assert "primrose" in blocker.body and "primrose" in fix.body
    await harness.until(has_label(harness, fix.id, "agent/claimed"))
    board.edit_repository(SITE, name="web")
    await anyio.sleep(300)
    assert [each.id for each in list_blockers(harness)] == [blocker.id]
    assert not harness.said(item)

    harness.script.plan("*", finish_turn)
    board.set_check(f"main@{SITE}", "tests", "success")
    await harness.until(are_done(harness, item))
    assert not list_blockers(harness) and not board.item(fix.id).open
    assert set(read_ids) == {SITE}
    await anyio.sleep(150)
    read_ids.clear()
    await anyio.sleep(300)
    assert read_ids == []


@virtual
async def test_renamed_repository_keeps_its_table_and_its_running_work(harness, specs):
    async def change_protected_file(turn):
        await turn.work(100)
        turn.files["deploy/key"] = "text"
        await turn.finish()

    harness.script.plan("*", change_protected_file)
    tables = f'agents.IMP.repo = "all"\n{ALL_REPOSITORIES}{SITE_TABLE}protected_paths = ["deploy/"]\n'
    member = await start_organisation(harness, tables)
    nudges, item = record_nudges(member.fleet), harness.offer(repository_id=SITE)
    await harness.until(has_running_turns(harness))
    assert specs[0].get_moved_url() is None
    harness.board.edit_repository(SITE, name="web")
    await harness.until(has_label(harness, item, HOLD))
    assert len(harness.script.turns) == 1 and not harness.script.remote
    assert specs[0].get_moved_url() == "https://git.example.org/acme/web.git"
    assert "renamed to acme/web" in list_problems(member)["repos.site.url"]
    assert nudges.count("Check repos.site.url") == 1
    harness.board.unlabel(item, HOLD)
    await harness.until(has_label(harness, item, "agent/review"))
    assert list(harness.script.remote) == [specs[0].branch] == [f"boardmate/main-{split_item_id(item)[0]}"]


@virtual
async def test_clone_address_on_another_site_is_never_used(harness, specs):
    member = await start_organisation(
        harness, 'trackers.main.endpoint = "https://git.example.org"\n' + ALL_REPOSITORIES
    )
    app, site, docs = harness.board.repositories
    harness.board.repositories = (app, replace(site, url="https://mirror.example.org/acme/site.git"), docs)
    item = harness.offer(repository_id=SITE)
    await harness.until(are_done(harness, harness.offer(repository_id=DOCS)))
    assert [spec.repo.url for spec in specs] == [docs.url]
    assert "its clone address is not on the tracker's site" in explain(member, item)


@virtual
async def test_bare_pull_number_of_a_single_repository_fleet_stays_in_its_repository(harness):
    add_repositories(harness)
    board = harness.board
    item = board.create("Do it", labels=["agent/claimed", "agent/review"], repository_id=SITE).id
    record = Record(key="pull", item_key=f"main/{split_item_id(item)[0]}")
    body = signature.sign_post("For it.", "imp", record, hidden=True, max_length=10_000)
    pull = board.open_pull("topic", "Do it", body, by="bot", repository_id=SITE).id
    number = split_item_id(pull)[0]
    claim = Claim(instance="other", prefix="IMP", epoch=1, state="waiting", lease=600, at=harness.now(), pull=number)
    for record in (
        Record(key="claim", claim=claim),
        Record(key="summary", delivered=Delivered(pull=number, review=True)),
    ):
        board.say(item, signature.sign_post("Done.", "imp", record, hidden=True, max_length=10_000), by="bot")
    with pytest.raises(NotFound):
        board.pull(number)
    fleet = (await harness.start(ALL_REPOSITORIES)).fleet
    await harness.until(lambda: (job := fleet.jobs.get_job(f"main/{item}")) and job.phase == "review")
    assert fleet.budgets.get_account_key(f"main/{pull}") == f"main/{item}"
    board.merge(pull)
    await harness.until(are_done(harness, item))
    assert not harness.script.turns


@virtual
async def test_operator_names_items_and_repositories(harness):
    member = await start_organisation(harness, private=["docs"])
    board = harness.board
    first = board.create("First", repository_id=SITE)
    number = split_item_id(first.id)[0]
    board.items[number] = replace(first, id=number, identifier=f"app#{number}", uid="other")
    board.edit(number)
    only = board.create("Only", repository_id=DOCS)
    await anyio.sleep(30)
    for fleet in (member.fleet, offline_fleet.build_fleet(member.fleet.settings, member.fleet.store)):
        for name in ("site#{}", " Acme/Site#{} ", "main/site#{}", "MAIN/acme/site#{}", "main/{}@101"):
            assert items.find_item(fleet, name.format(number))[1].item.id == first.id
        assert items.find_item(fleet, f"main/{number}")[1].item.id == number
        assert items.find_item(fleet, split_item_id(only.id)[0])[1].item.id == only.id
        with pytest.raises(BoardmateError, match=f"More than one repository .* app#{number} or site#{number}"):
            items.find_item(fleet, f"#{number}")
        with pytest.raises(items.UnknownName):
            items.find_item(fleet, f"docs#{number}")
        assert items.find_board_item(fleet, fleet.boards["main"], split_item_id(only.id)[0]).item.id == only.id
        with pytest.raises(BoardmateError, match="More than one repository"):
            items.find_board_item(fleet, fleet.boards["main"], number)

    for name, home in (("Site", APP), ("acme/docs", DOCS)):
        await tracking.create_announcement(member.fleet, requests.Announce(f"Frozen {name}", repo=name))
        (announcement,) = board.find(f"Frozen {name}")
        assert get_repository_id(announcement.id) == home
        assert f"Repo: acme/{name.lower().removeprefix('acme/')}" in announcement.body
    with pytest.raises(items.UnknownName, match="There is no repo all; the fleet has app, site, docs"):
        await tracking.create_announcement(member.fleet, requests.Announce("Frozen", repo="all"))


@pytest.mark.parametrize("is_recreated", [False, True])
@virtual
async def test_renamed_hold_label_is_repaired_in_its_repository(harness, monkeypatch, is_recreated):
    board, read_ids, generations = harness.board, [], {APP: 1, SITE: 1, DOCS: 1}

    class LabelIdsClient(harness_module._OrganisationClient):  # a subclass, since `isinstance` caches by class
        async def list_label_ids(self):
            read_ids.append(self.repository_id)
            ids = {label.lower(): ["1"] for label in self.labels.by_key().values()}
            return ids | {HOLD: [str(generations[self.repository_id])] if generations[self.repository_id] else []}

        async def prepare_labels(self, extra, create):
            generations[self.repository_id] = generations[self.repository_id] or 3
            return []

    monkeypatch.setattr(harness_module, "_OrganisationClient", LabelIdsClient)
    add_repositories(harness)
    held, lifted = harness.offer("Held", HOLD, repository_id=SITE), harness.offer("Lifted", HOLD)
    nudges = record_nudges((await harness.start(ALL_REPOSITORIES)).fleet)
    generations[SITE] = 2 if is_recreated else 0
    board.edit(held, labels=("agent/ready", "paused"))
    board.unlabel(lifted, HOLD)
    await harness.until(are_done(harness, lifted))
    assert board.item(held).has(HOLD) and not harness.said(held)
    assert sum("Renamed or deleted" in title for title in nudges) == 1
    assert DOCS not in read_ids


@virtual
async def test_restore_of_one_repository_is_detected(harness):
    harness.script.plan("*", edit_file)
    member = await start_organisation(harness)
    item = harness.offer(repository_id=SITE)
    backup = harness.board.item(item)
    await harness.until(has_label(harness, item, "agent/review"))
    for _ in range(4):
        await anyio.sleep(10)
        harness.board.create("Newer", repository_id=DOCS)
    await anyio.sleep(30)
    await member.stop()
    harness.board.items[item] = backup
    await member.start()
    assert any("was restored" in nudge.title for nudge in member.fleet.nudges)


@virtual
async def test_scheduled_agent_and_reload_use_the_coordination_repository(harness, specs, monkeypatch):
    checked = []

    async def record_check(source, repo, authorization):
        checked.append(repo.url)

    monkeypatch.setattr(scripted._WorkspaceSource, "check", record_check)
    fleet = (await start_organisation(harness, 'agents.IMP.schedule = "*/5 * * * *"\n' + ALL_REPOSITORIES)).fleet
    repos = {"all": replace(fleet.settings.repos["all"], verify="make test")}
    await apply_settings(fleet, replace(fleet.settings, repos=repos))
    harness.board.create("CI is down", "", BLOCKER_LABELS, repository_id=SITE)
    await harness.until(lambda: specs)
    assert checked == ["https://git.example.org/acme/app.git"]
    assert (specs[0].repo.url, specs[0].repo.verify) == (checked[0], "make test")


@virtual
async def test_slow_merge_delays_no_merge_in_another_repository(harness, monkeypatch):
    merge_pull, started_ids = ForgeClient.merge_pull, []

    async def merge_slowly(client, pull_id, expected_head):
        started_ids.append(get_repository_id(pull_id))
        await anyio.sleep(300)
        return await merge_pull(client, pull_id, expected_head)

    monkeypatch.setattr(ForgeClient, "merge_pull", merge_slowly)
    harness.script.plan("*", edit_file)
    await start_organisation(harness, ALL_REPOSITORIES + 'merge = "approved"\n')
    offered = [harness.offer(repository_id=each) for each in (SITE, SITE, DOCS)]
    await harness.until(lambda: all(harness.board.item(item).has("agent/review") for item in offered))
    for pull in list(harness.board.pulls.values()):
        harness.board.set_check(pull.head, "tests", "success")
        harness.board.approve(pull.id)
    await anyio.sleep(100)
    assert sorted(started_ids) == [SITE, DOCS]
    await harness.until(are_done(harness, *offered), within=1200)


@virtual
async def test_fleet_that_moves_to_an_organisation_keeps_its_work(harness, specs):
    harness.script.plan("*", edit_file)
    member = await harness.start('trackers.main.poll_interval = "20s"', repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    await member.stop()
    add_repositories(harness)
    harness.board.edit_repository(APP)
    del member.tables["repos"]["app"]["url"]
    await member.start()
    (pull,) = harness.board.pulls
    harness.board.request_changes(pull, "Add another file.")
    await harness.until(lambda: len(harness.script.remote[specs[0].branch]) == 2)
    await harness.until(has_label(harness, item, "agent/review"))
    assert list(harness.board.pulls) == [pull] and len(specs) == 1
    assert len({turn.session for turn in harness.script.turns}) == 1


@virtual
async def test_table_with_a_name_that_the_forge_redirects_applies_with_a_new_state_directory(harness, specs):
    add_repositories(harness)
    harness.board.edit_repository(SITE, name="www", former_names=("acme/site",))
    await harness.start(ALL_REPOSITORIES + SITE_TABLE)
    harness.offer(repository_id=SITE)
    await harness.until(lambda: specs)
    assert (specs[0].repo.name, specs[0].repo.full_name) == ("site", "acme/www")


@pytest.mark.parametrize(("setting", "expected"), [("", False), ('trackers.main.coordination = "code"', True)])
@virtual
async def test_forge_needs_issues_only_if_an_agent_uses_them(harness, setting, expected):
    harness.boards.setdefault("code", MemoryBoard(harness.now)).add_repository("app")
    tables = 'trackers.code.kind = "simulated"\nagents.IMP.tracker = "main"\nrepos.all.forge = "code"\n'
    settings = (await harness.start(tables + setting)).fleet.settings
    assert [build_connection(settings, each).needs_issues for each in settings.trackers.values()] == [True, expected]


@pytest.mark.parametrize("name_private", [False, True])
@virtual
async def test_metrics_name_private_repositories_only_on_request(harness, name_private):
    settings = f"server.metrics_name_private = {str(name_private).lower()}\n{ALL_REPOSITORIES}"
    member = await start_organisation(harness, settings, private=("site", "docs"))
    harness.board.create("CI is down", "", BLOCKER_LABELS, repository_id=SITE)
    for usd, name in enumerate(("app", "site", "docs"), 1):
        add_result(member.fleet.results.ledger, usd, "", "merged", member.now(), usd=usd, repository=f"acme/{name}")
    await anyio.sleep(60)
    await (gauges := ReportGauges(member.fleet)).refresh_reports()
    samples = [
        sample for each in (gauges, Gauges(member.fleet)) for family in each.collect() for sample in family.samples
    ]
    costs = {s.labels["repository"]: s.value for s in samples if s.name.endswith("repository_cost_per_merge_usd")}
    assert costs == {"acme/app": 1} | ({"acme/site": 2, "acme/docs": 3} if name_private else {"(private)": 2.5})
    assert ("site" in str(samples)) == name_private
