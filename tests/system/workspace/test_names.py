import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.execution.names import build_branch_name

pairs = st.tuples(*[st.text("aA1-_. /", max_size=3)] * 2)


@pytest.mark.parametrize(("pair", "name"), [(("main", "12"), "main-12"), (("board", "BOARD-7"), "board-BOARD-7")])
def test_usual_names_have_no_digest(pair, name):
    assert build_branch_name(*pair) == f"boardmate/{name}"


@given(st.text(), st.text())
def test_git_accepts_any_name(tracker, identifier):
    assert (
        subprocess.run(["git", "check-ref-format", f"refs/heads/{build_branch_name(tracker, identifier)}"]).returncode
        == 0
    )


@given(st.sets(pairs, max_size=50))
def test_names_differ_even_where_case_is_ignored(items):
    items |= {("a-1", "2"), ("a", "1-2"), ("a", "B"), ("a", "b"), ("A", "B")}
    assert len({build_branch_name(*pair).lower() for pair in items}) == len(items)
