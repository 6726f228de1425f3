"""The report's periods, its CSV and its terminal output."""

import csv
import io
import json
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import anyio
import pytest
from msgspec.structs import replace

from runtime.cli.report import find_local_time_zone
from runtime.cli.report_view import render_report
from runtime.cli.terminal import print_parts
from runtime.control import offline_fleet, report
from runtime.control.report_csv import escape_text
from runtime.control.report_requests import ExportReport, GetReport
from runtime.domain.errors import BoardmateError
from runtime.domain.text import periods
from runtime.settings.load import parse_settings
from runtime.state.store.database import InProcessDatabase, apply_migrations, list_migrations, open_on_disk
from runtime.state.store.store import Store, open_store
from tests.benchmarks.results_year import write_results_year

BERLIN = periods.parse_time_zone("Europe/Berlin")
NOW = datetime.fromisoformat("2026-10-26T09:30+01:00").timestamp()
"""The clocks in Berlin went back on the day before."""
FLEET = '[trackers.main]\nkind = "local"\n[executors.agent]\nkind = "command"\ncommand = ["true"]\n[agents.IMP]\n'
TITLE = '=HYPERLINK("x");\r\n"Größe", \x1b[31m[bold]red[/bold] hunter2 ' + "界" * 60


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A stopped fleet with 400 items in the year before `NOW`. The last has `TITLE`."""
    settings = parse_settings(FLEET, tmp_path_factory.mktemp("report") / "fleet.toml", {})
    write_results_year(settings.state_dir, 400, NOW)

    async def rename_item():
        async with open_on_disk(settings.state_dir / "state.db") as database, open_store(database) as store:
            result = store.results.get("main/BOARD-400", "0")
            store.results.put(result.key, replace(result, title=TITLE, name="a-long-repository-name#400"), "0")

    anyio.run(rename_item)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offline_fleet, "time", type("Clock", (), {"time": lambda: NOW}))
        with offline_fleet.open_snapshot(replace(settings, secrets=("hunter2",))) as fleet:
            yield fleet


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("since", " 24H ", "2026-10-25T09:30+01:00"),
        ("since", "2 days ago", "2026-10-24T10:30+02:00"),
        ("since", "1w", "2026-10-19T10:30+02:00"),
        ("since", "Yesterday", "2026-10-25T00:00+02:00"),
        ("until", "yesterday", "2026-10-26T00:00+01:00"),
        ("since", "today", "2026-10-26T00:00+01:00"),
        ("since", "2026-07-01", "2026-07-01T00:00+02:00"),
        ("until", "2026-07-01", "2026-07-02T00:00+02:00"),
        ("until", "2026-07-01 18:00", "2026-07-01T18:00+02:00"),
        ("since", "2026-10-25t02:30:00 +01:00", "2026-10-25T02:30+01:00"),
        ("since", "2026-07-01T18:00z", "2026-07-01T18:00Z"),
        ("since", "@1790000000", "2026-09-21T14:13:20Z"),
    ],
)
def test_a_bound_is_read_in_the_time_zone(name, text, expected):
    assert periods.parse_bound(name, text, NOW, BERLIN) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"since": "01/02/2026"}, "since '01/02/2026' is ambiguous, as the day or the month may be first"),
        ({"since": "3.4."}, "ambiguous, as the day"),
        ({"since": "2 months"}, "months and years differ in length"),
        ({"since": "2026-10-25 02:30"}, "the clocks went back"),
        ({"since": "2026-03-29 02:30"}, "does not exist"),
        ({"since": "2026-02-30"}, "not a valid date"),
        ({"since": "0001-01-01"}, "years 2000 to 2199"),
        ({"since": "24"}, "must be a duration such as 24h"),
        ({"since": "-1h"}, "must be a duration such as 24h"),
        ({"since": "9999d"}, "at most 3650d"),
        ({"since": "2027-01-01"}, "is in the future"),
        ({"until": "3d"}, "since '24h' is after until '3d'"),
        ({"since": "90d", "interval": "hour"}, "over 1,000 hours"),
        *(({"time_zone": name}, "is unknown") for name in ("Europe", "../../etc/passwd", "Mars/Olympus", "a\0")),
    ],
)
def test_a_bad_period_is_refused_with_its_reason(fleet, fields, reason):
    with pytest.raises(BoardmateError) as error:
        report.get_report(fleet, GetReport(**{"time_zone": "europe/berlin"} | fields))
    assert reason in str(error.value)


def test_the_trend_follows_daylight_saving_and_offsets(fleet):
    def list_trend(time_zone="Europe/Berlin", **fields):
        trend = report.get_report(fleet, GetReport(time_zone=time_zone, **fields)).trend
        return [(row.label, round((row.until - row.since) / 3600, 2)) for row in trend]

    assert list_trend(since="2026-10-24", interval="day") == [
        ("2026-10-24", 24),
        ("2026-10-25", 25),
        ("2026-10-26", 9.5),
    ]
    assert list_trend(since="2026-10-21", interval="week") == [("2026-10-19", 121), ("2026-10-26", 9.5)]
    hours = [label[-5:] for label, _ in list_trend(since="yesterday", until="yesterday")]
    assert (len(hours), hours[:5]) == (25, ["00:00", "01:00", "02:00", "02:00", "03:00"])
    assert list_trend("+05:45", since="1h") == [("2026-10-26 13:00", 0.75), ("2026-10-26 14:00", 0.25)]


@pytest.mark.parametrize("period", [{"since": "2000-01-01"}, {"since": "200d", "until": "100d"}])
def test_every_table_adds_up_to_the_totals(fleet, period):
    view = report.get_report(fleet, GetReport(**period, limit=500, sort="cost"))
    for rows in (view.agents, view.models, view.repositories, view.trend):
        for name in ("usd", "merged", "completed", "abandoned", "run_count", "unpriced_run_count"):
            assert sum(getattr(row, name) or 0 for row in rows) == pytest.approx(getattr(view.totals, name)) != 0
    assert sum(row.period_usd or 0 for row in view.items) == pytest.approx(view.totals.usd)
    costs = [row.usd or 0 for row in view.items]
    assert len(costs) == view.item_count and costs == sorted(costs, reverse=True)
    assert report.get_report(fleet, GetReport(**period, offset=20, limit=5, sort="cost")).items == view.items[20:25]


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+1", "-2", "@SUM(A1)", " =1", "\t1", "\uff1d1", "'a", "007", "1/2", "1e5", "Mar 3", "TRUE", "#N/A"],
)
def test_text_that_a_spreadsheet_would_interpret_gets_an_apostrophe(text):
    assert escape_text(text) == f"'{text}"


def test_other_text_is_unchanged():
    texts = ["", "#12", "BOARD-7", "3 bugs in a=b", "Mark done", "https://example.org/1", "True story"]
    assert list(map(escape_text, texts)) == texts


def test_the_csv_has_every_item_and_keeps_text_in_its_cell(fleet):
    content = report.get_csv(fleet, ExportReport(since="all", time_zone="Europe/Berlin")).content
    assert content.startswith(b'\xef\xbb\xbf"item","title"') and content.endswith(b"\r\n")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert (len(rows), rows[0]["title"]) == (400, "'" + report.get_report(fleet, GetReport()).items[0].title)
    assert rows[0]["title"].startswith("'" + TITLE[:30]) and "hunter2" not in rows[0]["title"]
    assert rows[-1]["started_at"] == "2025-10-26 09:30:00"
    assert {row["usd"] for row in rows if row["unpriced_run_count"] != "0"} == {""}
    for table, first_column in (("agents", "name"), ("trend", "label")):
        assert report.get_csv(fleet, ExportReport(table=table)).content.startswith(f'\ufeff"{first_column}"'.encode())


@pytest.mark.parametrize("table", ["items", "repositories", "trend"])
def test_terminal_output_is_plain_text_of_80_columns(fleet, capsys, table):
    print_parts(*render_report(report.get_report(fleet, GetReport(since="all", limit=400)), table, 0, BERLIN))
    output = capsys.readouterr().out
    assert max(len(line) + line.count("界") for line in output.splitlines()) <= 80
    assert "\x1b" not in output and "\r" not in output and "lower bound" in output
    assert ("sitory-name#400" in output, "unknown  " in output) == (table == "items",) * 2


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("Asia/Tokyo", "Asia/Tokyo"), (":/usr/share/zoneinfo/Asia/Tokyo", "Asia/Tokyo"), ("XYZ-3", "+0300")],
)
def test_the_command_uses_the_time_zone_of_its_own_environment(monkeypatch, variable, expected):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", variable)
        time.tzset()
        name = find_local_time_zone()
    time.tzset()
    assert name == expected and periods.parse_time_zone(name)


def test_the_migration_finds_the_merged_pull_requests_of_schema_1():
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        apply_migrations(connection, list_migrations()[:1])
        for key, merged_at in (("main/1", None), ("main/2", "2026-01-01T00:00:00Z")):
            item = {"id": "1", "identifier": "1", "title": "", "state": "closed", "state_type": "completed"}
            item |= {"is_pull": True, "raw": {"pull_request": {"merged_at": merged_at}}}
            document = json.dumps({"tracker": "main", "item": item})
            connection.execute("INSERT INTO items (grp, id, doc) VALUES (?, '', ?)", (key, document))
        items = Store(InProcessDatabase(connection)).items
        assert [items.get(key).item.is_merged for key in ("main/1", "main/2")] == [False, True]
