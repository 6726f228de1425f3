"""An agent that uses every tool of its tracker's pack, and checks each result."""

TOOL_COMMENT = "A comment from the tool"


class PackCaller:
    def __init__(self, turn, name):
        self._turn, self._name, self.called_tools = turn, name, set()

    async def call_unchecked(self, suffix, **arguments):
        self.called_tools.add(name := f"{self._name}_{suffix}")
        return await self._turn.call(name, **arguments)

    async def __call__(self, suffix, **arguments):
        result = await self.call_unchecked(suffix, **arguments)
        assert "error" not in result, (suffix, result)
        return result


async def exercise_pack(turn, kind, title):
    """Call every tool in the pack of the tracker `kind`, and return their names."""
    pack = PackCaller(turn, kind.removesuffix("-mcp"))
    if kind != "memory":
        posted = await _check_common_tools(pack, turn.item, title)
        await (
            _check_chat_tools(pack, title) if kind in ("slack", "discord") else _check_issue_tools(pack, title, posted)
        )
    if kind == "linear":
        result = await pack("graphql", query=f'{{ issue(id: "{turn.item}") {{ title }} }}')
        assert result == {"data": {"issue": {"title": title}}}
    return pack.called_tools


async def _check_common_tools(pack, item, title):
    where = {"and": [{"field": "labels", "op": "contains", "value": "agent/claimed"}, {"title": title}]}
    (row,) = (await pack("query", where=where))["items"]
    assert list(row) == ["id", "identifier", "title", "state", "state_type", "labels", "url"]
    assert row["identifier"] == item
    posted = await pack("comment", body=TOOL_COMMENT)
    assert await pack("comment", body=TOOL_COMMENT) == posted
    await pack("update_status", status="started")
    assert "Call finish" in (await pack.call_unchecked("update_status", status="done"))["error"]
    assert "no item" in (await pack.call_unchecked("comment", item="99999", body="Lost"))["error"]
    assert "arguments" in (await pack.call_unchecked("query", limit="many"))["error"]
    return posted["id"]


async def _check_issue_tools(pack, title, posted):
    assert (await pack("read_issue"))["title"] == title
    await pack("update_comment", id=posted, body=f"{TOOL_COMMENT}, edited")
    claim, comment = (await pack("list_comments"))["comments"]
    assert (comment["id"], comment["agent"], comment["body"]) == (posted, "imp", f"{TOOL_COMMENT}, edited")
    assert "only your own" in (await pack.call_unchecked("update_comment", id=claim["id"], body="Mine"))["error"]

    assert (
        "agent/ready" in (await pack.call_unchecked("create_issue", title="More work", labels=["agent/ready"]))["error"]
    )
    created = await pack("create_issue", title="A follow-up", body="For later")
    assert await pack("create_issue", title="A follow-up", body="For later") == created
    await pack("update_status", item=created["item"], status="completed")
    issue = await pack("read_issue", item=created["item"])
    assert (issue["title"], issue["body"], issue["state_type"]) == ("A follow-up", "For later", "completed")


async def _check_chat_tools(pack, title):
    thread = await pack("read_thread")
    assert (thread["title"], thread["messages"][-1]["text"]) == (title, TOOL_COMMENT)
    assert (await pack("user_info", user=thread["author"]))["trusted"]
    assert any(title in message["text"] for message in (await pack("channel_context"))["messages"])
