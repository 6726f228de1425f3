"""`executors.NAME.fallback` in the fleet file."""

import pytest

from runtime import plugins
from runtime.domain.errors import SettingsError
from runtime.domain.ports.executor import Provider
from runtime.domain.ports.tracker import NoOptions
from runtime.domain.rules import reloading
from runtime.settings.load import parse_settings

POOL = Provider(kind="far", options=NoOptions, create=None, runs=lambda options: "c")


def parse_fleet(*, pools="", prefix="IMP", names="abc", programs=True, **fallbacks):
    text = f'trackers.main.kind = "plain"\nagents.{prefix}.executor = "{names[0]}"\n'
    for name in names:
        text += f"[executors.{name}]\n" + ('kind = "far"\n' if name in pools else 'kind = "shell"\ncommand = ["x"]\n')
        text += f'fallback = "{fallbacks[name]}"\n' if name in fallbacks else ""
    with plugins.registered("executors", "far", POOL):
        return parse_settings(text, "fleet.toml", {}, programs=programs)


@pytest.mark.parametrize("options", [{}, {"programs": False}, {"pools": "abc"}])
def test_fallbacks_form_a_chain(options):
    assert parse_fleet(a="c", c="b", **options).get_executor_chain("a") == ["a", "c", "b"]
    assert parse_fleet(a="c", **options).list_used_executors() == ["a", "c"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"a": "z"}, "executors.a.fallback names 'z', which is not among the executors"),
        ({"a": ""}, "executors.a.fallback names ''"),
        ({"a": "a"}, "executors.a.fallback names a itself"),
        ({"a": "b", "b": "c", "c": "b"}, r"executors.c.fallback makes a cycle \(b -> c -> b\)"),
        ({"a": "b", "pools": "a"}, "only one of the two is a pool"),
        ({"a": "b", "pools": "b"}, "only one of the two is a pool"),
    ],
)
def test_invalid_fallback_is_refused(keys, expected):
    with pytest.raises(SettingsError, match=expected):
        parse_fleet(**keys)


def test_agent_that_a_reload_removes_keeps_its_fallback_until_it_has_left():
    plan = reloading.plan_reload(parse_fleet(a="b"), parse_fleet(prefix="DOC", names="d"))
    assert plan.settings.list_used_executors() == ["a", "b", "d"]
