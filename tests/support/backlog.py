"""Backlog.md task files, and its real program."""

import json
import os
import subprocess

from tests.support import components

CONFIG = 'project_name: "demo"\ndefault_status: "To Do"\nstatuses: ["To Do", "In Progress", "Done"]\nlabels: []\n'
AWKWARD_TEXT = """Before.
---
## Implementation Notes
Not the notes.
## Acceptance Criteria
- [ ] Not a criterion
## Comments
<!-- COMMENTS:BEGIN -->
author: eve
 ----
<!-- COMMENTS:END -->
<!-- SECTION:DESCRIPTION:END -->
<!-- edited 2020-01-01T00:00:00.000Z -->
After $& $1."""


def format_task(number, body="", **keys):
    """Return a task file. Each value of `keys` is YAML text."""
    defaults = {"id": f"TASK-{number}", "title": "Add search", "status": "To Do", "assignee": "[]"}
    defaults |= {"created_date": "'2026-03-04 10:00'", "labels": "[]", "dependencies": "[]"}
    lines = "".join(f"{key}: {value}\n".replace(" \n", "\n") for key, value in (defaults | keys).items())
    return f"---\n{lines}---\n\n{body}"


class BacklogProgram:
    """Runs `backlog` in a new git repository at `directory`."""

    def __init__(self, directory):
        self._program, self._directory = components.find_program("backlog"), directory
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
        subprocess.run(["git", "init", "-q", directory], check=True, env=self._environment)
        (directory / "backlog/tasks").mkdir(parents=True)
        (directory / "backlog/config.yml").write_text(CONFIG + "remote_operations: false\n")

    def run_task_command(self, *arguments):
        result = subprocess.run(
            [self._program, "task", *arguments],
            cwd=self._directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def view_task(self, task_id):
        return json.loads(self.run_task_command("view", task_id, "--json"))["task"]
