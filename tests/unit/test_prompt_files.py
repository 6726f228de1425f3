"""An agent's prompt file: what stays text, and which mistakes stop start-up."""

import pytest

from runtime.agent.prompts import ItemText, Prompts
from runtime.domain.errors import SettingsError
from runtime.domain.model.settings import AgentSettings

ITEM = ItemText(identifier="7", title="Fix it", labels=("needs review",))


@pytest.fixture
def write_prompt(tmp_path):
    def write(content, **settings):
        path = tmp_path / "own.md"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return AgentSettings(prefix="IMP", prompt=path, **settings)

    return write


def render_prompt(agent, item=ITEM):
    prompts = Prompts()
    prompts.check(agent)
    return prompts.render_instructions(agent, item, 2, "boardmate/main-7")


@pytest.mark.parametrize(
    "text",
    [
        "Count with ${#files[@]}.\nKeep this.\nStrip with ${name#}",
        "Test ${#} and ${#1}, then ${#a[${i}]}.",
        "## Style {#style}\nKeep this. #}",
        "Svelte has {#if open}, which stays.",
    ],
)
def test_braces_of_other_languages_stay_text(write_prompt, text):
    assert render_prompt(write_prompt(text)) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a{# note #}b{#note#}c {#- ${#x} and ${#} -#} d{#{{ old }}#}{#\nnote\n#}", "abcd"),
        ("{% raw %}${#a} {# b #} {{ c }}{% endraw %} {{ '${#d}' }}", "${#a} {# b #} {{ c }} ${#d}"),
        ('\ufeffa\r\n{%\xa0if\xa0"needs\xa0review" in item.labels %}  \r\nb\r\n{% endif %}\xa0\rc', "a\nb\nc"),
        (
            "{% if attempt > 1 %}{% set name = item.title %}{% endif %}{% if attempt > 1 %}{{ name }}{% endif %}",
            "Fix it",
        ),
        ("{% for label in item.labels %}{{ loop.index }} {{ label.upper() }}{% endfor %}", "1 NEEDS REVIEW"),
        ("{% for item in [{'x': 1}] %}{{ item.x }}{% endfor %}{{ range(2) | list }}", "1[0, 1]"),
        ("{% macro show(value) %}{{ value.role }}{{ varargs | length }}{% endmacro %}{{ show({'role': 1}) }}", "10"),
        ("{% if team is defined %}{{ team.name }}{% endif %}{{ item.due | default('soon') }}", "soon"),
        ("{% set ns = namespace(count=0) %}{% set ns.count = 3 %}{{ ns.count }} {{ item['title'] }}", "3 Fix it"),
    ],
)
def test_valid_templates_render(write_prompt, text, expected):
    assert render_prompt(write_prompt(text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ atempt }}", r"no variable 'atempt'.*did you mean attempt"),
        ("{{ item.titel }}", r"no attribute 'titel'.*did you mean title"),
        ("{{ agent['rol'] }}", "no attribute 'rol'"),
        ("{{ item.title.uper() }}", "no attribute 'uper'"),
        ("{{ item.title | uper }}", "no filter 'uper'"),
        ("{{ attempt is evn }}", "no test 'evn'"),
        ("{% set issue = item %}{{ issue.titel }}", "no attribute 'titel'"),
        ("{% for label in item.labels %}{{ label.name }}{% endfor %}", "no attribute 'name'"),
        ("{{ “text” }}", "Use straight quotes"),
        ("${{ secrets.TOKEN }}", "no variable 'secrets'.*raw"),
    ],
)
def test_a_mistake_in_a_branch_that_is_not_taken_stops_start_up(write_prompt, text, cause):
    agent = write_prompt(f'Work.\n{{% if "rare" in item.labels %}}\n{text}\n{{% endif %}}')
    with pytest.raises(SettingsError, match=rf"own\.md, line 3: .*{cause}"):
        Prompts().check(agent)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{% if attempt > 1 %}{{ attempt + "th" }}{% endif %}', "cannot be rendered when attempt is 2"),
        ("Wait\n5 µs".encode("cp1252"), "line 2 is not UTF-8"),
        ("Work".encode("utf-16"), "line 1 is not UTF-8"),
        ("Work".encode("utf-16-le"), "line 1 has a NUL"),
    ],
)
def test_an_unusable_file_is_refused_by_name(write_prompt, content, cause):
    with pytest.raises(SettingsError, match=rf"own\.md.*{cause}"):
        Prompts().check(write_prompt(content))


def test_a_file_that_two_agents_share_is_checked_for_each(write_prompt):
    prompts = Prompts()
    prompts.check(write_prompt("{{ item.title }}"))
    with pytest.raises(SettingsError, match="a scheduled run has no item"):
        prompts.check(write_prompt("{{ item.title }}", schedule="0 9 * * *"))
    guarded = write_prompt("{% if item %}{{ item.title }}{% else %}Sweep.{% endif %}", schedule="0 9 * * *")
    assert render_prompt(guarded, None) == "Sweep."


def test_a_misspelling_in_a_later_edit_keeps_the_last_valid_text(write_prompt):
    prompts, agent = Prompts(), write_prompt("Good")
    prompts.check(agent)
    write_prompt("{% if attempt > 5 %}{{ brnch }}{% endif %}")
    assert prompts.render_instructions(agent, ITEM, 6, "") == "Good"
    assert "brnch" in prompts.problems[str(agent.prompt)]
