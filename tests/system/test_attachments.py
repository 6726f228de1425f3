"""A `command` agent in the sandbox reads the attachments of a private repository."""

from pathlib import Path

from tests.support.attachments import upload_asset
from tests.support.fleets import build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.sandbox import require_bubblewrap

SCRIPT = """
path=$(grep -o '/[^`]*-crash.log')
touch "$path.new" 2>/dev/null || access=read-only
echo "$(cat "$path") is $access at $path in $(ls "$(dirname "$path")/.." | xargs)"
"""


def test_a_reply_reads_an_issues_file_which_is_removed_afterwards(fleets, gitea):
    require_bubblewrap()
    repo = Repo(gitea, private=True)
    number = repo.create_issue()
    upload_asset(repo, f"issues/{number}", "crash.log", b"primrose")
    fleets(build_tracker_table(repo), {"kind": "command", "command": ["sh", "-c", SCRIPT]}).start()
    repo.add_comment(number, "/imp why?")
    (reply,) = wait_until(lambda: repo.list_comments(number, "primrose is read-only at"))
    assert "in attachments home work\n" in reply
    wait_until(lambda: not Path(reply.split()[4]).parent.exists())
