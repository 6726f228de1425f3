"""Scripted agents. They take time, spend, change files, and end their runs in every way that a real one can.

A comment that requires a response contains "about q12", and the response contains "Re q12".
"""

import re
from typing import cast
from weakref import WeakKeyDictionary

import anyio
import anyio.lowlevel

from runtime.domain.errors import AgentError, AgentRateLimited
from runtime.domain.model.records import Spend
from runtime.domain.ports.executor import Listener
from runtime.domain.ports.tools import ToolHost
from runtime.testing.scripted import Turn
from runtime.testing.simulation.events import AgentRun, Prompted, Spent
from runtime.testing.simulation.host import Host
from runtime.testing.simulation.planners import Planner

ABOUT, RE = re.compile(r"\babout ([a-z]\d+)"), re.compile(r"\bRe ([a-z]\d+)")
_NEW_COMMENTS = "# New comments to act on"
_UNPOSTED = re.compile(r"before your summary was posted.*\n.*\n.*")
_ANY_RUN = ("die", "give up", "stall", "idle", "rate limit", "overspend", "mention", "mention")
_ON_AN_ITEM = (*_ANY_RUN, "ask", "ask", "ask", "ask", "hold", "assume", "comment", "announce")


class Agents:
    """The agents of one host."""

    def __init__(self, host: Host) -> None:
        self._host, self._environment = host, host.environment
        self._random = host.environment.create_random(f"agents {host.number}")
        self._review_random = host.environment.create_random(f"agents' reviews {host.number}")
        self._length_random = host.environment.create_random(f"agents' long runs {host.number}")
        self._planner = Planner(host.environment, host.number)
        self._runs: WeakKeyDictionary[Listener, AgentRun] = WeakKeyDictionary()

    async def run_turn(self, turn: Turn) -> None:
        environment, random = self._environment, self._random
        run = self._begin_turn(turn)
        is_irregular = environment.are_faults_active and random.random() < environment.scenario.irregularity
        behaviour = random.choice(_ON_AN_ITEM if run.is_work_run else _ANY_RUN) if is_irregular else "finish"
        environment.trace_event(
            run.by,
            f"/{run.agent.handle} {'works' if run.is_work_run else 'replies'} on #{run.item}, and will {behaviour}",
        )
        length = random.uniform(0.1, 2) * environment.scenario.run_time / (1 if run.is_work_run else 3)
        run.is_working = True
        try:
            if run.is_work_run and self._length_random.random() < environment.scenario.long_run_share:
                await self._work_for_leases(turn, run)
            for _ in range(60 if behaviour == "overspend" else 2):
                await turn.work(length / (10 if behaviour == "overspend" else 2))
                await self._report_spend(turn, run)
        finally:
            run.is_working = False
        if run.is_work_run and random.random() < 0.7:
            turn.files[f"{environment.create_tag('f')}.txt"] = "changed"
        await self._count_step()
        if behaviour == "finish":
            await self._review_pull(turn, run)
            behaviour = "plan" if self._planner.should_propose(turn, run) else behaviour
        await self._end_turn(turn, run, behaviour)

    async def _work_for_leases(self, turn: Turn, run: AgentRun) -> None:
        end_time = self._environment.now() + self._length_random.uniform(0, 3) * run.agent.limits.lease
        while self._environment.are_faults_active and self._environment.now() < end_time:
            await turn.work(run.agent.limits.stall / 2)
            if self._length_random.random() < 0.5:
                await self._report_spend(turn, run)

    async def _review_pull(self, turn: Turn, run: AgentRun) -> None:
        """Where a fleet may merge, an agent often approves the pull request that it is asked about."""
        environment, can_review = self._environment, "submit_review" in cast(ToolHost, turn.listener).tools
        is_merge_enabled = any(board.is_merge_enabled for board in environment.boards.values())
        if can_review and is_merge_enabled and not run.is_work_run and self._review_random.random() < 0.7:
            environment.counts["agents' reviews"] += 1
            result = await turn.call(
                "submit_review", verdict="approve", body=_format_response(run, environment.create_tag("w"))
            )
            if "note" in result:  # the review has answered the comments so far
                run.comment_tags.clear()

    def _begin_turn(self, turn: Turn) -> AgentRun:
        host, first = self._host, turn.listener not in self._runs
        host.machine.script.turns.clear()
        if first:
            works = "ask" in cast(ToolHost, turn.listener).tools
            agent, item_id = host.settings.agents[turn.prefix], self._environment.item_ids.get(turn.item, "")
            self._runs[turn.listener] = AgentRun(host.instance, host.settings, agent, item_id, works, host.skew)
            self._environment.counts["runs"] += 1
        run = self._runs[turn.listener]
        run.comment_tags |= dict.fromkeys(ABOUT.findall(turn.text.partition(_NEW_COMMENTS)[2]))
        if unposted := _UNPOSTED.search(turn.text):
            run.comment_tags |= dict.fromkeys(RE.findall(unposted[0]))
        self._environment.publish_event(Prompted(run, turn.text, first))
        return run

    async def _count_step(self) -> None:
        self._host.count_step()
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _report_spend(self, turn: Turn, run: AgentRun) -> None:
        scenario, share = self._environment.scenario, self._random.uniform(0.2, 1)
        spend = Spend(usd=round(share * scenario.report_usd, 2), tokens=int(share * scenario.report_tokens))
        self._environment.publish_event(Spent(run, spend))
        turn.listener.spent(spend.usd, spend.tokens)
        await self._count_step()

    async def _end_turn(self, turn: Turn, run: AgentRun, behaviour: str) -> None:
        environment, extra = self._environment, ""
        match behaviour:
            case "die":
                raise AgentError(self._random.choice(["The agent died.", "Its key has expired."]))
            case "rate limit":
                raise AgentRateLimited("Slow down.")
            case "stall":
                await anyio.sleep_forever()
            case "idle":
                return
            case "give up":
                await turn.call("give_up", reason="It cannot be done.")
                return
            case "ask":  # on the floor, so that no answer is remembered and each question parks
                question = f"Which way? {_format_response(run, environment.create_tag('w'))}"
                await turn.call(
                    "ask", question=question, options=["left", "right"], floor=run.settings.ladder.floor[:1]
                )
                return
            case "plan":
                if await self._planner.propose_plan(turn, run, _format_response(run, environment.create_tag("w"))):
                    return
            case "hold":
                await turn.call("request_feedback", reason=_format_response(run, environment.create_tag("w")))
                return
            case "assume":
                await turn.call(
                    "decide", choice=f"Go left, {environment.create_tag('w')}.", reversible=False, confident=True
                )
            case "comment":
                await turn.call("local_comment", body=f"Half way, {environment.create_tag('w')}.")
            case "announce":
                await turn.call(
                    "announce", message=f"Mind {environment.create_tag('n')}", priority="Critical", expires="2m"
                )
            case "mention":
                peers = [a for a in environment.agents.values() if a.tracker == run.agent.tracker]
                if run.item and (peers := [a for a in peers if a.prefix != run.agent.prefix]):
                    extra = f" /{self._random.choice(peers).handle} what about {environment.create_tag('a')}?"
        while (result := await turn.finish(_format_response(run, environment.create_tag("w")) + extra)).get(
            "status"
        ) == "refused":
            text = "\n".join(comment["text"] for comment in result["comments"])
            run.comment_tags |= dict.fromkeys(ABOUT.findall(text))
            environment.publish_event(Prompted(run, text, first=False))


def _format_response(run: AgentRun, tag: str) -> str:
    return " ".join([f"This is {tag}.", *(f"Re {comment_tag}." for comment_tag in run.comment_tags)])
