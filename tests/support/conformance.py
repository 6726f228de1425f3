"""Decides whether a built-in tracker's result of a conformance check is acceptable."""

_TRUSTED_LABELS = "untrusted label setters"
_FORGE = {"Acknowledge", "Atomic", "ByState", "Recovery"}
_JIRA = {"Acknowledge", "Atomic", "BoardIdentity", "LabelIds", "Members", "Recovery"}
_CHAT = {
    "Acknowledge",
    *("Atomic", "BoardIdentity", "ByState", "LabelIds", "LabelSetup", "Links", "Members"),
    *("Permissions", "SubItems", "Webhooks", _TRUSTED_LABELS),
}
MISSING_FEATURES = {
    "github": _FORGE,
    "forgejo": _FORGE | {"SubItems"},
    "gitlab": _FORGE,
    "linear": {"Acknowledge", "Atomic"},
    "jira": _JIRA,
    "jira-mcp": _JIRA | {"Permissions"},
    "slack": _CHAT,
    "discord": _CHAT,
    "local": {"Acknowledge", "BoardIdentity", "LabelIds", "LabelSetup", "Members", "Webhooks", _TRUSTED_LABELS},
    "memory": {"BoardIdentity", "LabelIds", _TRUSTED_LABELS},
}
"""The ports and traits that each kind may lack. A check that is skipped for any other reason fails its test."""


def assert_conforms(kind, result):
    reasons = {f"The client has no {feature}." for feature in MISSING_FEATURES[kind]}
    assert result.outcome == "passed" or (result.outcome == "skipped" and result.detail in reasons), result


async def create_epic(site):
    """On Jira, only an epic can be the parent of a task."""
    return site.state.create_issue("Plan", issuetype="Epic")["id"]
