import base64

import pytest

from runtime.domain.text.closing_keywords import disarm_closing_keywords
from runtime.execution.git.addresses import is_same_origin, resolve_submodule_url
from runtime.execution.publish.credentials import SecretScanner, extract_credentials

OWN = ["#12", "ENG-7", "https://git.example.org/acme/app/issues/12"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("This does not fix #1.", "This does not fix item #1."),
        ("CLOSES: #1 (resolved acme/site#3)", "CLOSES: item #1 (resolved item acme/site#3)"),
        ("**Fixes** [#123](x), reopens !4", "**Fixes** item [#123](x), reopens item !4"),
        ("Fixed\n#1, closing issue #2, fix#3", "Fixed\nitem #1, closing item #2, fix item #3"),
        ("fixes https://git.example.org/acme/app/issues/1", "fixes item https://git.example.org/acme/app/issues/1"),
        ("Completes eng-8, fixes GH-2", "Completes item eng-8, fixes item GH-2"),
        ("Closes #12, #13", "Closes item #12, #13"),
        ("Closes #12, and #3", "Closes item #12, and #3"),
        ("Closes #12, issue #3", "Closes item #12, issue #3"),
        (f"Closes{' ' * 30}#12{' ' * 30}#3", f"Closes{' ' * 30}item #12{' ' * 30}#3"),
        ("Fixes GL-3, fixes [issue:a/b/3]", "Fixes item GL-3, fixes item [issue:a/b/3]"),
        ("Fixes #12 [issue:3]", "Fixes item #12 [issue:3]"),
        ("Fixes https://example.org/log #3", "Fixes item https://example.org/log #3"),
        ("Fixes #12 https://example.org/log and #3", "Fixes item #12 https://example.org/log and #3"),
        (f"Fixes {'http://a.b ' * 30}#3", f"Fixes item {'http://a.b ' * 30}#3"),
        ("Fixes http://a.b/c/d/-/issues/incident/3", "Fixes item http://a.b/c/d/-/issues/incident/3"),
    ],
)
def test_a_closing_keyword_for_another_item_is_neutralized(text, expected):
    assert disarm_closing_keywords(text, OWN) == expected == disarm_closing_keywords(expected, OWN)


@pytest.mark.parametrize(
    "text",
    [
        *("Fixes #12", "Closes ENG-7", f"Fixes {OWN[2]}", "Fix UTF-8 decoding", "prefix #1", "A fix for #1"),
        *("Fixes https://example.org/log", "Fixes #12 https://example.org/log", "Fixes #12, and mentions #3"),
    ],
)
def test_other_text_is_unchanged(text):
    assert disarm_closing_keywords(text, OWN) == text


@pytest.mark.parametrize(
    ("parent", "url", "expected"),
    [
        ("https://host/acme/app.git", "../lib.git", "https://host/acme/lib.git"),
        ("https://host/acme/app/", "../../other/lib", "https://host/other/lib"),
        ("https://host/acme/app", "../../../../evil.example/lib", "https://host/evil.example/lib"),
        ("git@host:acme/app.git", "../lib.git", "git@host:acme/lib.git"),
        ("/srv/app.git", "./lib", "/srv/app.git/lib"),
        ("https://host/git/acme/app.git", "git@host:acme/lib.git", "https://host/git/acme/lib.git"),
        ("https://host/acme/team/app", "git@host:acme/lib", "https://host/acme/lib"),
        ("https://host/git/acme/team/app", "git@host:acme/team/lib", "https://host/git/acme/team/lib"),
        ("https://host/git/acme/app", "git@host:other/lib", "https://host/git/other/lib"),
        ("https://host:3000/acme/app", "ssh://git@host:22/acme/lib", "https://host:3000/acme/lib"),
        ("https://host/acme/app", "git@elsewhere:acme/lib", "git@elsewhere:acme/lib"),
    ],
)
def test_submodule_addresses(parent, url, expected):
    assert resolve_submodule_url(parent, url) == expected


@pytest.mark.parametrize(
    "url", ["http://host/lib", "https://host:444/lib", "https://host.example/lib", "https://host@other/lib", "host:lib"]
)
def test_the_credential_is_for_one_origin(url):
    assert is_same_origin("https://HOST:443/other/lib", "https://host/acme/app")
    assert not is_same_origin(url, "https://host/acme/app")


@pytest.mark.parametrize("prefix", [b"", b"a", b"ab"])
def test_a_secret_is_found_in_base64_across_chunks(prefix):
    data, scanner = (
        base64.b64encode(prefix + b"secret-value" + b"\xff\xff"),
        SecretScanner(["secret-value", "other-value"]),
    )
    for index in range(len(data)):
        scanner.feed(data[index : index + 1])
    assert scanner.finish() == {"secret-value"}
    assert scanner.finish() == set()


def test_only_the_credentials_of_a_configuration_file_count():
    text = 'model = "large-model-20260101"\napi_key = "abcdef0123456789"\ntoken = "$FROM_ENVIRONMENT"\n'
    assert extract_credentials("config.toml", text, is_listed=False) == {"abcdef0123456789"}
