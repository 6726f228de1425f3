import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.errors import SettingsError
from runtime.domain.model import settings
from runtime.domain.model.labels import Labels
from runtime.settings.jsonschema import fleet_schema
from runtime.settings.load import MAX_BYTES, load_settings, parse_settings
from runtime.settings.reader import get_file_fields

TOKEN = "hub-token-123456"
FILE = Path("/fleet/fleet.toml")
MANUAL = Path(__file__).parents[3] / "docs" / "fleet-file.md"


def build_toml(top="", tracker="", executor="", agent=""):
    return (
        f'{top}\n[trackers.main]\nkind = "hub"\n{tracker}\n'
        f'[executors.sh]\nkind = "shell"\ncommand = ["agent"]\n{executor}\n[agents.IMP]\n{agent}\n'
    )


def parse_fleet(env=None, secrets=True, **parts):
    return parse_settings(
        build_toml(**parts), FILE, {"HUB_TOKEN": TOKEN, "HOME": "/home/me", **(env or {})}, secrets=secrets
    )


def get_error_message(**parts):
    with pytest.raises(SettingsError) as caught:
        parse_fleet(**parts)
    message = str(caught.value)
    assert message.startswith(f"{FILE}: ")
    assert TOKEN not in message
    assert caught.value.__context__ is None
    return message


def test_omitted_values_get_defaults():
    settings = parse_fleet(top='[repos.app]\nurl = "../app"\nforge = "main"')
    tracker, agent, repo = settings.trackers["main"], settings.agents["IMP"], settings.repos["app"]
    assert (tracker.name, tracker.coordination, tracker.tools) == ("main", "main", ("hub",))
    assert (tracker.endpoint, tracker.api_key, tracker.poll_interval) == ("https://hub.example.org", TOKEN, 20)
    assert (agent.prefix, agent.handle, agent.tracker, agent.executor, agent.repo) == (
        "IMP",
        "imp",
        "main",
        "sh",
        "app",
    )
    assert (repo.name, repo.url, repo.ci_interval) == ("app", "/app", 120)
    assert (settings.file, settings.state_dir) == (FILE, Path("/fleet/.boardmate"))
    assert (settings.memory.path, tracker.options.cache) == (Path("/fleet/decisions"), Path("/fleet/cache"))
    assert settings.executors["sh"].options.command == ("agent",)


def test_explicit_values_override_inherited_ones():
    settings = parse_fleet(
        top='[repos.app]\nurl = "git@host:a/b"\n[limits]\nlease = "1m"\nitem_usd = 5',
        tracker='token = "$OTHER"\nslug = "a/b"\ncache = "~/c"\ntools = []\nlabels = { ready = " go " }',
        agent='repo = ""\nitem_usd = 2\nlimits = { stall = "2m" }\nlistens = { imp = "ci-blocker", "*" = "HIGH" }',
        env={"OTHER": "other\r\n", "HUB_PROJECT": "c/d"},
    )
    tracker, agent = settings.trackers["main"], settings.agents["IMP"]
    assert (tracker.api_key, tracker.tools, tracker.options.project) == ("other", (), "a/b")
    assert tracker.options.cache == Path("/home/me/c")
    assert tracker.labels == Labels(ready="go", hold="needs-feedback")
    assert (agent.repo, settings.repos["app"].url) == ("", "git@host:a/b")
    assert (agent.limits.lease, agent.limits.stall, agent.limits.item_usd, settings.limits.item_usd) == (60, 120, 2, 5)
    assert agent.listens == {"IMP": "CI-Blocker", "*": "High"}


def test_actor_options_are_parsed():
    (actor,) = parse_fleet(top='[[actors]]\nkind = "sweeper"\nolder-than = "2d"\nreport = "out.md"').actors
    assert (actor.kind, actor.options.older_than, actor.options.report) == ("sweeper", 172800, Path("/fleet/out.md"))


def test_only_a_whole_string_is_a_variable():
    settings = parse_fleet(
        top='[server]\nport = "$N"\n[repos.app]\nurl = "x"\nverify = "echo $N"',
        tracker='trusted = ["${N}"]\nsweep_interval = "$D"',
        env={"N": "80", "D": "1m"},
    )
    assert (settings.server.port, settings.repos["app"].verify) == (80, "echo $N")
    assert (settings.trackers["main"].trusted, settings.trackers["main"].sweep_interval) == (("80",), 60)


INVALID_SETTINGS = [
    ("top", "concurency = 2\nfoo = 1", r"unknown keys concurency \(did you mean concurrency\?\), foo; the top level"),
    ("top", "secrets = []", "unknown key secrets"),
    ("top", "concurrency = 0", "concurrency must be a whole number.*>= 1"),
    ("top", "concurrency = true", "concurrency must be a whole number"),
    ("top", "\nkeep = 30s", 'not valid TOML.*line 2.*"quotes"'),
    ("top", "keep = “3s”", "straight quotes"),
    ("top", "keep = 30", 'keep needs a unit; write "30s"'),
    ("top", 'keep = "0s"', "keep must be longer than zero"),
    ("top", 'state_dir = ""', "state_dir is empty"),
    ("top", "limits.item_usd = inf", "limits.item_usd must be a finite number"),
    ("top", "server = 80", "server must be a table"),
    ("top", "a" + ".a" * 100_000 + " = 1", "nested"),
    ("top", "a = " + "[" * 5000, "nested"),
    ("top", '[actors]\nkind = "sweeper"', r"\[\[actors\]\]"),
    ("top", '[[actors]]\nkind = "sweper"', r"actors\[0\].kind: .*did you mean sweeper"),
    ("top", '[[actors]]\nkind = "sweeper"\nolder-than = 3', r"actors\[0\].older-than needs a unit"),
    ("top", '[trackers]\nkind = "hub"', r"trackers.kind is not in a named table"),
    ("top", "[trackers.b]", "trackers.b.kind is missing; choose from .*hub"),
    ("top", '[trackers.b]\nkind = "plain"', "agents.IMP.tracker is needed.*b, main"),
    ("top", "[repos.app]", "repos.app.url is missing"),
    ("top", '[repos.app]\nurl = "x"\nforge = "mian"', "repos.app.forge names 'mian'.*did you mean main"),
    ("top", '[repos."../x"]\nurl = "x"', 'repos."../x" is not a usable name'),
    ("top", "[agents.imp]", "agents.imp and agents.IMP are both"),
    ("top", '[agents.B]\nhandle = "IMP"', "agents.B.handle and agents.IMP.handle are both"),
    ("top", "[agents.boardMATE]", "reserved"),
    ("top", '[agents."A]B"]', "not a usable name"),
    ("tracker", 'projct = "a"\nreviwer = "b"', r"main.projct \(did you mean project\?\), trackers.main.reviwer \(did"),
    ("tracker", 'project = "$HUB_TOKEN"', r"trackers.main.project must be owner/name, not '\*\*\*'"),
    ("tracker", 'slug = "a/b"\nproject = "a/b"', "trackers.main.slug and trackers.main.project mean the same"),
    ("tracker", 'api_key = "$NOPE"', r"trackers.main.api_key reads \$NOPE, which is not set"),
    ("tracker", 'api_key = ""', "trackers.main.api_key is missing; set it, or export HUB_TOKEN"),
    ("tracker", f"api_key = {TOKEN}", "not valid TOML.*line 4"),
    ("tracker", f'api_key = ["{TOKEN}"]', "trackers.main.api_key must be text"),
    ("tracker", 'endpoint = "hub.example.org"', "trackers.main.endpoint must be a full address"),
    ("tracker", 'trusted = "ann"', "trackers.main.trusted must be a list"),
    ("tracker", 'labels.redy = "x"', r"trackers.main.labels.redy \(did you mean ready"),
    ("tracker", 'labels.ready = "Agent/Claimed "', "labels.ready and trackers.main.labels.claimed are both"),
    ("tracker", 'labels.ready = " "', "labels.ready must be a label's name"),
    ("tracker", 'coordination = "ops"', "trackers.main.coordination names 'ops'"),
    ("tracker", 'tools = ["hubb"]', "trackers.main.tools names 'hubb'.*did you mean hub"),
    ("executor", 'sandbox = "bublewrap"', "executors.sh.sandbox cannot be.*did you mean bubblewrap"),
    ("executor", "sandbox = []", "executors.sh.sandbox is an empty list"),
    ("executor", 'home_files = ["../x"]', r"executors.sh.home_files\[0\] must be relative"),
    ("executor", 'env = ["$HUB_TOKEN"]', r"executors.sh.env\[0\] must be a variable's bare name"),
    ("executor", 'env = ["HUB_TOKEN"]', r"executors.sh.env \(HUB_TOKEN\) would hand agents.*trackers.main.api_key"),
    ("executor", 'set_env = { X = "$HUB_TOKEN" }', "executors.sh.set_env.X would hand agents"),
    ("executor", f'set_env = {{ X = "Bearer {TOKEN}" }}', "executors.sh.set_env.X would hand agents"),
    ("agent", 'executor = "$HUB_TOKEN"', r"agents.IMP.executor names '\*\*\*'"),
    ("agent", 'repo = "app"', "agents.IMP.repo names 'app'.*there are none"),
    ("agent", 'handle = "@imp"', "agents.IMP.handle is not a usable name"),
    ("agent", 'role = "a\\nb"', "agents.IMP.role goes into the title"),
    ("agent", 'role = "X (Cycle 9)"', "agents.IMP.role goes into the title"),
    ("agent", 'prompt = "no.md"', "agents.IMP.prompt: there is no file /fleet/no.md"),
    ("agent", 'listens = { A = "hgih" }', "agents.IMP.listens.A cannot be 'hgih'.*did you mean High"),
    ("agent", 'listens = { "A*" = "High" }', "must be one whole prefix"),
    ("agent", 'listens = { imp = "High", IMP = "Low" }', "names a prefix twice"),
    ("agent", 'schedule = "61 * * * *"', "agents.IMP.schedule is not a cron line"),
    ("agent", 'schedule = "* * * * * *"', "five fields"),
    ("agent", 'stall = "1m"\nlimits.stall = "2m"', "agents.IMP.stall is also set"),
]


@pytest.mark.parametrize(
    ("part", "lines", "message"), INVALID_SETTINGS, ids=[lines[:40] for _, lines, _ in INVALID_SETTINGS]
)
def test_invalid_setting_is_named_in_the_error(part, lines, message):
    assert re.search(message, get_error_message(**{part: lines}))


@pytest.mark.parametrize("section", ["trackers", "executors", "agents"])
def test_required_section_must_not_be_empty(section):
    with pytest.raises(SettingsError, match=f"{section} is missing; add"):
        parse_settings(re.sub(rf"(?s)\[{section}.*?(\n\n|\Z)", "", build_toml()), FILE, {"HUB_TOKEN": TOKEN})


def test_an_empty_variable_is_not_a_value():
    assert "reads $X, which is empty" in get_error_message(tracker='reviewer = "$X"', env={"X": " "})
    assert "api_key is missing" in get_error_message(env={"HUB_TOKEN": ""})


def test_coordination_does_not_chain():
    other = '[trackers.b]\nkind = "plain"\ncoordination = "main"'
    assert "itself coordinates" in get_error_message(top=other, tracker='coordination = "b"', agent='tracker = "b"')


def test_credential_leak_is_detected_under_another_variable_name():
    assert "agents.IMP.api_key" in get_error_message(
        executor='env = ["COPY"]', agent='api_key = "own-token-1"', env={"COPY": "own-token-1"}
    )


CREDENTIALS = {
    "top": 'nudge.urls = ["tgram://1:bot-token/2"]\n[repos.app]\nurl = "https://me:pass%40word@host/a.git"',
    "tracker": 'webhook_secret = "$HOOK"\napp_token = "app-token-1"\nproject_key = "$HUB_PROJECT_KEY"',
    "executor": 'env = ["LLM_API_KEY", "EDITOR", "PIN_TOKEN"]\nset_env = { DB = "$DB_PASSWORD" }',
}


def test_credentials_are_collected():
    env = {"HOOK": "hook-value", "LLM_API_KEY": "model-key", "DB_PASSWORD": "db-password", "PIN_TOKEN": "123"}
    settings = parse_fleet(**CREDENTIALS, env=env | {"EDITOR": "/usr/bin/vi", "HUB_PROJECT_KEY": "PLATFORM"})
    assert set(settings.secrets) == {
        *(TOKEN, "hook-value", "model-key", "db-password", "app-token-1"),
        *("tgram://1:bot-token/2", "pass%40word", "pass@word"),
    }


def test_without_secrets_none_is_needed_or_kept():
    settings = parse_settings(
        build_toml(**CREDENTIALS, agent='api_key = "op://a/b/c"'), FILE, {"HUB_PROJECT_KEY": "ENG"}, secrets=False
    )
    tracker = settings.trackers["main"]
    assert {tracker.api_key, tracker.webhook_secret, tracker.options.app_token, settings.agents["IMP"].api_key} == {""}
    assert (tracker.options.project_key, settings.repos["app"].url) == ("ENG", "https://host/a.git")
    assert settings.nudge.urls == ()
    assert parse_fleet(secrets=False).trackers["main"].api_key == ""


def test_op_references_are_read_from_1password(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert "put `op` on the PATH" in get_error_message(tracker='api_key = "op://v/i/f"', env=env)
    op = tmp_path / "op"
    op.write_text(
        f'#!/bin/sh\necho "$3" >> "{tmp_path}/calls"\n'
        '[ "$1 $3" = "read op://my vault/i/f" ] && printf vault-value && exit\necho "not signed in" >&2; exit 1\n'
    )
    op.chmod(0o755)
    settings = parse_fleet(tracker='api_key = "op://my vault/i/f"\nreviewer = "op://my vault/i/f"', env=env)
    assert (settings.trackers["main"].api_key, settings.secrets) == ("vault-value", ("vault-value",))
    assert (tmp_path / "calls").read_text() == "op://my vault/i/f\n"
    assert re.search("main.api_key.*not signed in", get_error_message(tracker='api_key = "op://v/i/f"', env=env))


def test_file_encodings_and_size_limit(tmp_path):
    file, env = tmp_path / "fleet.toml", {"HUB_TOKEN": TOKEN}
    with pytest.raises(SettingsError, match="no such file"):
        load_settings(file, env)
    file.write_bytes(build_toml().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_settings(file, env) == parse_settings(build_toml(), file, env)
    for data, message in [(build_toml().encode("utf-16"), "save the file as UTF-8"), (b"#" * (MAX_BYTES + 1), "1 MB")]:
        file.write_bytes(data)
        with pytest.raises(SettingsError, match=message):
            load_settings(file, env)


ALL_KEYS = [
    (part, key)
    for part, classes in {
        "top": [settings.Settings],
        "tracker": [settings.TrackerSettings],
        "executor": [settings.ExecutorSettings],
        "agent": [settings.AgentSettings, settings.Limits],
    }.items()
    for cls in classes
    for key in get_file_fields(cls)
]
ARBITRARY_VALUES = [
    "1",
    "-1.5",
    "true",
    "[]",
    "[1]",
    '[["a"]]',
    "{}",
    "{ a = 1 }",
    "[{}]",
    "2020-01-01",
    '""',
    '"x"',
    '"\\u0000"',
]


@pytest.mark.parametrize(("part", "key"), ALL_KEYS)
def test_any_value_loads_or_is_refused_by_name(part, key):
    for value in ARBITRARY_VALUES:
        try:
            parse_fleet(**{part: f"{key} = {value}"})
        except SettingsError as error:
            assert key in str(error) or "not valid TOML" in str(error)


@given(st.text())
def test_any_role_is_kept_on_one_line_or_refused(role):
    try:
        kept = parse_fleet(agent=f"role = {json.dumps(role, ensure_ascii=False)}").agents["IMP"].role
    except SettingsError:
        return
    assert kept.splitlines() == [kept.strip()]


def test_loading_imports_only_the_named_kinds():
    document = 'trackers.a.kind = "memory"\nexecutors.a = { kind = "command", command = ["x"] }\n[agents.A]'
    script = f"import sys, runtime.settings.load as l; l.parse_settings({document!r}, 'f.toml'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "adapters.trackers.memory" in modules
    assert not {"adapters.trackers.forgejo", "adapters.executors.acp", "actors", "cronsim"} & set(modules)


def test_the_json_schema_knows_each_kinds_options():
    document = json.loads(json.dumps(fleet_schema()))
    jsonschema.Draft7Validator.check_schema(document)
    validator = jsonschema.Draft7Validator(document)
    validator.validate(tomllib.loads(build_toml(**CREDENTIALS, agent='item_usd = 3\nlistens = { A = "high" }')))
    validator.validate(
        tomllib.loads(build_toml(top='[[actors]]\nkind = "sweeper"\nolder-than = "1h"', tracker='slug = "a"'))
    )
    for invalid in (
        {"tracker": "projct = 1"},
        {"top": "keep = 3"},
        {"agent": 'prefix = "A"'},
        {"top": "concurrency = 0"},
    ):
        assert not validator.is_valid(tomllib.loads(build_toml(**invalid)))


def test_the_manual_names_every_key():
    manual = MANUAL.read_text()
    tables = [Labels, *(cls for cls in settings.Table.__subclasses__() if cls.__module__ == settings.__name__)]
    assert [
        key for cls in tables for key in get_file_fields(cls) if not re.search(rf"`\[*(\w+\.)?{key}[`.\]]", manual)
    ] == []


def test_the_manuals_example_loads():
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", MANUAL.read_text())
    assert parse_settings(example, FILE, {"FORGEJO_TOKEN": TOKEN}).agents["IMP"].repo == "app"
