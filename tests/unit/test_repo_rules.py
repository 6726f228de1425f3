"""The rules that choose an item's repository and read a person's answer, and the `repos` tables of an organisation."""

import tomllib

import jsonschema
import pytest

from runtime.domain.errors import SettingsError
from runtime.domain.model.items import Item, Project
from runtime.domain.model.repositories import Repository
from runtime.domain.rules.repo_questions import build_question, parse_answer
from runtime.domain.rules.repo_routing import choose_repository
from runtime.settings.jsonschema import fleet_schema
from runtime.settings.load import parse_settings

NAMES = ("acme/app", "acme/site", "acme/no-code", "acme/next.js", "acme/tools", "other/tools", "acme/old")
REPOSITORIES = {
    name: Repository(
        id=name, name=name, full_name=name, url="", skip_reason="it is archived" if "old" in name else None
    )
    for name in NAMES
}
ROUTES = {"web shop": "site", "legacy": "old"}
QUESTION = build_question("it is unclear", [REPOSITORIES["acme/site"], REPOSITORIES["acme/app"]])


def list_named(name):
    return [each for each in REPOSITORIES.values() if name.lower() in (each.id, each.id.partition("/")[2])]


def describe_choice(choice):
    return choice.repository.id if choice.repository else f"none: {choice.reason}"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(
            ({"labels": (label, "app")}, "acme/site")
            for label in ("repo:site", "Repo/Site", " REPO : acme/site ", "repo::site", "repository: site")
        ),
        ({"labels": ("repo:site", "repo/acme/site")}, "acme/site"),
        ({"labels": ("repo:site", "repo:app")}, "none: its labels name 2 repositories"),
        ({"labels": ("repo:site", "repo:sight")}, "none: its labels name `sight`, and I know no"),
        ({"labels": ("repo:old", "app")}, "none: its labels name `old`, in which I cannot work, as it is archived"),
        ({"labels": ("repo:tools",)}, "none: its labels name 2"),
        ({"labels": ("repo:other/tools",)}, "other/tools"),
        ({"labels": ("bug", "App", "old", "repo:", "report:site")}, "acme/app"),
        ({"components": ("site",), "project": Project("Web Shop")}, "acme/site"),
        ({"components": ("app",), "project": Project("Web Shop")}, "none: its labels, components and project name 2"),
        ({"labels": ("app",), "project": Project("Legacy")}, "none: its labels, components and project name `old`"),
        ({"labels": ("bug",), "project": Project("Q3")}, "none: no label"),
    ],
)
def test_item_fields_choose_a_repository(fields, expected):
    item = Item(id="1", identifier="1", title="Do it", state="Todo", state_type="unstarted", **fields)
    assert describe_choice(choose_repository(item, list_named, ROUTES)).startswith(expected)


@pytest.mark.parametrize(
    "reply",
    [
        *("2", "2.", "#2", "(2)", "**2**", "/imp 2", "@bot, option 2 please", "Use 2", "2, thanks!", "2. acme/site"),
        *("site", "SITE.", "`site`", "_site_", "acme/site", "repo:site", "repo: site", "Web  Shop", "@app site"),
        *(
            "https://git.example.org/acme/site",
            "<https://git.example.org/acme/site.git>",
            "git@example.org:acme/site.git",
        ),
        *("See [this](https://git.example.org/acme/site/src/app).", "It belongs in site, I think", "like site#12"),
        *("site. Don't forget the tests", "> 1. acme/app\n\nsite", "No, site"),
    ],
)
def test_answer_is_read_as_people_type_it(reply):
    assert describe_choice(parse_answer(reply, QUESTION, list_named, ROUTES, REPOSITORIES.get)) == "acme/site"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("no-code", "acme/no-code"),
        ("In next.js.", "acme/next.js"),
        *((reply, "none: the answer names no") for reply in ("3", "0", "", "I need 2 days", "website", "see #2 first")),
        *((reply, "none: the answer names 2") for reply in ("app and site", "1. site", "tools", "1, 2")),
        *((reply, "none: the answer is not definite") for reply in ("not site", "site?", "It isn’t app", "maybe app")),
        ("old", "none: the answer names `old`, in which I cannot work"),
        ("repo:sight", "none: the answer names `sight`"),
        ("x " * 1000 + "site", "none: the answer names no"),
    ],
    ids=lambda value: value[:20],
)
def test_answer_must_be_unambiguous(reply, expected):
    assert describe_choice(parse_answer(reply, QUESTION, list_named, ROUTES, REPOSITORIES.get)).startswith(expected)


FLEET = """
trackers.main.kind = "local"
executors.main = { kind = "command", command = ["true"] }
agents.DEV = {}
repos.all = { forge = "main", setup = "make", verify = "make test", ci_interval = "2m", commit.name = "Bot" }
"""
SITE = 'forge = "main", url = "https://git.example.org/acme/site.git"'


def test_own_table_inherits_from_the_general_one():
    more = f'repos.site = {{ {SITE}, verify = "", commit.sign_off = true }}\nrepos.other.url = "git@example.org:a/b"'
    settings = parse_settings(FLEET + more, "fleet.toml", {})
    site = settings.repos["site"]
    assert (site.setup, site.verify, site.ci_interval) == ("make", "", 120)
    assert (site.commit.name, site.commit.sign_off) == ("Bot", True)
    assert settings.repos["other"].setup == ""
    assert settings.agents["DEV"].repo == "all"


def test_route_is_not_a_credential_whatever_its_name():
    text = FLEET.replace('setup = "make"', 'routes = { "API  Token" = "auth-service", api_key = "key-service" }')
    settings = parse_settings(text, "fleet.toml", {})
    assert settings.repos["all"].routes == {"api token": "auth-service", "api_key": "key-service"}
    assert settings.secrets == ()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('repos.b.forge = "main"', "agents.DEV.repo is needed"),
        (f'repos.b.forge = "main"\nrepos.site = {{ {SITE} }}', "repos.all and repos.b are both for every repository"),
        (f'repos.a = {{ {SITE} }}\nrepos.b = {{ forge = "main", url = "git@x:Acme/Site" }}', "repos.a and repos.b are"),
        (f'repos.site = {{ {SITE}, routes.a = "b" }}', "repos.site.routes chooses among"),
        ('repos.b = { forge = "main", routes = { a = "b", A = "c" } }', "names 'A' twice"),
        ('repos.b = { forge = "main", routes.a = " " }', "repos.b.routes.a needs a name"),
        ('repos.b = { forge = "main", routes.a = 1 }', "repos.b.routes.a must be text"),
        ('repos.b = { url = ".", setup_inputs = ["a", "../b"] }', r"repos.b.setup_inputs\[1\] has"),
        ('repos.b = { url = ".", setup_inputs = "uv.lock" }', "repos.b.setup_inputs must be a list"),
    ],
)
def test_ambiguous_tables_are_refused(more, message):
    with pytest.raises(SettingsError, match=message):
        parse_settings(FLEET + more, "fleet.toml", {})


def test_schema_requires_a_url_or_a_forge_and_allows_routes_only_without_a_url():
    validator = jsonschema.Draft7Validator(fleet_schema()["properties"]["repos"]["additionalProperties"])
    tables = ('forge = "main"\nroutes.a = "b"', 'url = "."', 'setup = "make"', 'url = "."\nroutes.a = "b"')
    assert [validator.is_valid(tomllib.loads(table)) for table in tables] == [True, True, False, False]
