"""The fleet file as editors save it, and how `doctor` names a refused memory file."""

import json

import pytest

from runtime.domain.errors import SettingsError
from runtime.settings.load import load_settings

FLEET = """# Café
state_dir = "my state"

[trackers.main]
kind = "local"
labels = { hold = "on hold" }

[executors.main]
kind = "command"
command = ["git", "--version"]
sandbox = "none"

[agents.IMP]
"""


@pytest.mark.parametrize("text", [FLEET.replace(" ", "\xa0"), FLEET.replace("\n", "\r")])
def test_no_break_spaces_and_line_ends_give_the_same_settings(tmp_path, text):
    (path := tmp_path / "fleet.toml").write_text(FLEET)
    expected = load_settings(path)
    path.write_text(text)
    assert load_settings(path) == expected


def test_an_escape_gives_a_real_no_break_space(tmp_path):
    (path := tmp_path / "fleet.toml").write_text(FLEET.replace("my state", r"my\u00a0state"))
    assert load_settings(path).state_dir.name == "my\xa0state"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FLEET.replace("é", "e").encode("utf-16-le"), "save the file as UTF-8"),
        (f"```toml\n{FLEET}```\n".encode(), "Markdown code fence"),
    ],
)
def test_load_error_names_the_file_and_the_cause(tmp_path, content, cause):
    (path := tmp_path / "fleet.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=rf"fleet\.toml: .*{cause}"):
        load_settings(path)


def test_doctor_fails_for_each_refused_memory_file(machine):
    (machine.directory / "fleet.toml").write_text(FLEET)
    (directory := machine.directory / "decisions").mkdir()
    for name in ("preferences.md", "timeout.md"):
        (directory / name).write_bytes("5 µs".encode("cp1252"))
    findings = json.loads(machine.invoke_cli("doctor", "--json").stdout)["findings"]
    assert [(entry["status"], entry["detail"], entry["fix"]) for entry in findings if entry["subject"] == "memory"] == [
        ("failed", f"{directory / name} is not used: line 1 is not UTF-8.", "Save the file as UTF-8.")
        for name in ("preferences.md", "timeout.md")
    ]
