"""Runs the doctor's checks of one tracker in this process."""

from contextlib import AsyncExitStack

import msgspec

from runtime.cli.setup.findings import Report
from runtime.cli.setup.tracker_checks import check_forge, check_tracker
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.forge import Forge
from runtime.settings.load import parse_settings


async def list_findings(tracker, directory, *, with_forge=False, **tables):
    executors = {"one": {"kind": "command", "command": ["true"]}}
    tables = {"trackers": {"main": tracker}, "executors": executors, "agents": {"A": {}}} | tables
    settings = parse_settings(msgspec.toml.encode(tables).decode(), directory / "fleet.toml", {})
    report = Report(lambda finding: None)
    async with AsyncExitStack() as stack:
        checked = await check_tracker(settings, settings.trackers["main"], report, stack)
        if with_forge and isinstance(checked.client, Forge):
            await check_forge(settings, RepoSettings(name="app", url="unused", forge="main"), checked, report)
    return report.findings
