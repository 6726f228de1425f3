"""The core contains no tracker-specific name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
NAMES = (
    "forgejo|gitea|github|gitlab(?!-ci)|jira|atlassian|slack|discord|graphql|linear[_.]|(?-i:Linear)|[\"']linear[\"']"
)
API_STRINGS = r"/api/v\d|/rest/api|\bjql\b|x-hub-|xox[abp]-|lin_api|conversations\.\w+\(|chat\.postMessage|thread_ts"
FILE_FORMATS = r"\.\w+/(workflows/|actions/|ci/|(pull|merge)_request_template)|git-lfs\\.github"
"""Paths of CI definitions and templates, and the header of a Git LFS pointer. Any repository may have them."""
MODEL_VENDORS = r"(?i)github.?copilot|copilot_github|openrouter\.ai/api/v1"


def test_no_name_or_api_string_of_a_tracker_is_outside_its_adapter():
    pattern = re.compile(f"{NAMES}|{API_STRINGS}", re.IGNORECASE)
    files = [path for top in ("runtime", "actors") for path in (ROOT / top).rglob("*") if path.is_file()]
    violations = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in files
        if path.suffix != ".pyc"
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1)
        if pattern.search(re.sub(f"{MODEL_VENDORS}|{FILE_FORMATS}", "", line))
    ]
    assert len(files) > 100
    assert not violations
