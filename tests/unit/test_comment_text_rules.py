"""Whom a comment speaks to, and which edits matter."""

import pytest

from runtime.domain.rules.comment_edits import has_new_finding, is_replaced
from runtime.domain.text.mentions import find_vocatives


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("@Alice can you look?", {"alice"}),
        ("Hi @alice, @bob and @carol: thoughts?", {"alice", "bob", "carol"}),
        ("What do you think, @alice?", {"alice"}),
        ("What do you think, @alice.", {"alice"}),
        ("Could you check this @alice?", {"alice"}),
        ("> @bob wrote this\n\n@alice is that so?", {"alice"}),
        ("Rename it, as @alice suggested.", set()),
        ("@alice says Redis.", set()),
        ("@alice's version is better, so use it.", set()),
        ("Can you use the helper by @alice?", set()),
        ("Could you use @dataclass?", set()),
        ("Use @dataclass here.", set()),
        ("Rename it. @alice, do you agree?", set()),
        ("`@alice` is a bad name.", set()),
        ("    @property\n\nAdd that.", set()),
        ("@" + "a " * 50_000 + "@", {"a"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value)[:40],
)
def test_only_a_name_that_is_spoken_to_is_a_vocative(text, expected_names):
    assert find_vocatives(text) == expected_names


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("use teh  new parser", "Use the **new** parser.", False),
        ("It is neccessary", "It is necessary", False),
        ("- [ ] tests", "- [x] tests", False),
        ("Use tabs", "Use spaces", True),
        ("Do not merge", "Do merge", True),
        ("Make it sync", "Make it async", True),
        ("Merge it now", "Merge it not", True),
        ("Wait 30000 ms", "Wait 3000 ms", True),
        ("Test x == 1", "Test x != 1", True),
        ("Call `parse_a`", "Call `parse_b`", True),
    ],
)
def test_a_correction_does_not_replace_a_comment(old, new, expected):
    assert is_replaced(old, new) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("At 9f8e7d6 (14:02), see https://ci.example/2\n\n- a.py:12 leaks\n- b.py:3 races", False),
        ("- a.py:10 leaks", False),
        ("- a.py:10 leaks\n- c.py:1 overflows", True),
    ],
)
def test_a_bots_edit_counts_only_for_a_new_line(new, expected):
    old = "At 1a2b3c4 (09:30), see https://ci.example/1\n- a.py:10 leaks\n- b.py:3 races"
    assert has_new_finding(old, new) == expected
