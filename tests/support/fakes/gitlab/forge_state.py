"""Merge requests and pipelines, and the rules by which GitLab changes them. Tests act as people by these methods."""

import hashlib
import re
from dataclasses import dataclass, field

from tests.support.fakes.gitlab.render import render_user
from tests.support.fakes.gitlab.repository import Commit, Repository

_DRAFT_TITLE = re.compile(r"\[draft\]|\(draft\)|draft:", re.IGNORECASE)


def get_forge(project):
    if not hasattr(project, "forge"):
        project.forge = Forge(project)
    return project.forge


def open_change(project, author="agent", files=None, **fields):
    """Push `files`, by default `app.py`, to the branch `feature`, and return a new merge request for it."""
    forge = get_forge(project)
    forge.push_files("feature", files or {"app.py": "one\n"})
    return forge.open_merge_request(author, "feature", **fields)


@dataclass(eq=False)
class Job:
    id: int
    name: str
    status: str
    kind: str = "job"
    """Or `trigger`, or `external` for a commit status."""
    allow_failure: bool = False
    failure_reason: str = "script_failure"
    log: bytes = b""
    downstream: Pipeline | None = None


@dataclass(eq=False, repr=False)
class Pipeline:
    project: object
    id: int
    sha: str
    ref: str
    source: str
    updated_at: float
    status: str = "created"
    yaml_errors: str | None = None
    jobs: dict[str, Job] = field(default_factory=dict)
    """The latest attempt of each, by name."""

    def set_job(self, name, status, **fields):
        """Add the job, or retry it, which gives it a new id. `updated_at` changes only with the pipeline's status."""
        self.jobs[name] = job = Job(self.project.instance.create_id("job"), name, status, **fields)
        statuses = {
            each.status
            for each in self.jobs.values()
            if not (each.allow_failure and each.status in ("failed", "canceled", "manual"))
        }
        order = ("running", "pending", "manual", "created", "failed", "canceled")
        new_status = next((each for each in order if each in statuses), "success")
        if new_status != self.status or job.kind != "external":  # a job makes the pipeline run in between
            self.status, self.updated_at = new_status, self.project.instance.get_time()
        return job


@dataclass
class Version:
    id: int
    head: str
    base: str
    start: str
    created_at: float


class Forge:
    """A project's repository, merge requests and pipelines."""

    def __init__(self, project):
        self.project, self.instance = project, project.instance
        self.repository = Repository()
        self.merge_requests, self.pipelines = {}, []
        self.version = (19, 2)
        self.merge_grants = {}
        """For each further branch rule, by its pattern: the fields of the entry that may merge."""
        self.merge_access_level = 30
        """Of the branch rule. GitLab's default for the default branch is 40."""
        self.is_refresh_delayed = False
        """The background job that shows a push in its merge request has not run."""

    def push_files(self, branch, files, author="agent"):
        """A new branch starts at `main`. Return the commit."""
        parent = self.repository.get_tip(branch) or self.repository.get_tip("main")
        commit = Commit((parent,), self.repository.read_commit(parent).files | files, f"{author}@example.org")
        self.repository.set_tip(branch, commit_id := self.repository.write_commit(commit))
        for merge_request in self.merge_requests.values():
            merge_request.refresh()
        return commit_id

    def open_merge_request(self, author, branch, title="Change", description=None, base="main", fork=None):
        """`fork` is a project. Its branch is kept in this project's repository."""
        issuable = self.project.create_issuable("merge_requests", author, title, description)
        self.merge_requests[issuable.iid] = merge_request = MergeRequest(self, issuable, branch, base, fork)
        return merge_request

    def adopt_issuable(self, issuable):
        self.push_files(branch := f"branch-{issuable.iid}", {branch: "text\n"})
        self.merge_requests[issuable.iid] = MergeRequest(self, issuable, branch, "main", None)

    def start_pipeline(self, sha, ref="main", source="push", **job_statuses):
        pipeline = Pipeline(
            self.project, self.instance.create_id("pipeline"), sha, ref, source, self.instance.get_time()
        )
        self.pipelines.append(pipeline)
        for name, status in job_statuses.items():
            pipeline.set_job(name, status)
        return pipeline


class MergeRequest:
    def __init__(self, forge, issuable, branch, base, fork):
        self.forge, self.issuable, self.branch, self.base, self.fork = forge, issuable, branch, base, fork
        self.instance, self.repository, self.settings = forge.instance, forge.repository, forge.project.settings
        self.versions, self.draft_notes = [], []
        self.reviewers, self.approvals, self.discussions = {}, {}, {}
        """States and times by username, and lists of notes by id."""
        self.merge_status, self.checked_commits = "unchecked", None
        self.auto_merge_sha = self.merge_error = None
        self.is_in_train = self.is_rebasing = False
        self.refresh()

    @property
    def head(self):
        return self.versions[-1].head

    @property
    def target_tip(self):
        return self.repository.get_tip(self.base)

    @property
    def diverged_count(self):
        return len(self.repository.list_missing_commits(self.target_tip, self.repository.get_tip(self.branch)))

    def refresh(self):
        """Follow pushes. As on the Free tier, approvals stay."""
        if not self.versions or (self.issuable.state == "opened" and not self.forge.is_refresh_delayed):
            tip, target_tip = self.repository.get_tip(self.branch), self.target_tip
            if not self.versions or tip != self.head:
                base, now = self.repository.find_merge_base(tip, target_tip), self.instance.get_time()
                self.versions.append(Version(self.instance.create_id("version"), tip, base, target_tip, now))
                self.repository.publish_ref(f"refs/merge-requests/{self.issuable.iid}/head", tip)
                self.issuable.updated_at = now if self.versions[1:] else self.issuable.updated_at
                self.merge_error = None
                self.auto_merge_sha, self.is_in_train = None, False
            if self.checked_commits != (tip, target_tip):
                self.merge_status, self.checked_commits = "unchecked", (tip, target_tip)
        is_draft = bool(_DRAFT_TITLE.match(self.issuable.title))
        self.issuable.extra |= {
            "source_branch": self.branch,
            "target_branch": self.base,
            "source_project_id": (self.fork or self.forge.project).id,
            "sha": self.head,
            "draft": is_draft,
            "work_in_progress": is_draft,
            "reviewers": [render_user(self.instance, username) for username in self.reviewers],
            "merge_status": self.merge_status,
            "has_conflicts": self.merge_status == "cannot_be_merged",
            "merge_when_pipeline_succeeds": bool(self.auto_merge_sha),
        }
        self.issuable.extra["detailed_merge_status"] = self.get_detailed_status()

    def check_mergeability(self):
        has_commits = self.head != self.versions[-1].base
        can_merge = has_commits and self.repository.merge_files(self.checked_commits[1], self.head) is not None
        self.merge_status = "can_be_merged" if can_merge else "cannot_be_merged"

    def list_pipelines(self):
        prefix, heads = f"refs/merge-requests/{self.issuable.iid}/", [version.head for version in self.versions]
        pipelines = [
            each
            for each in (*self.forge.pipelines, *(get_forge(self.fork).pipelines if self.fork else ()))
            if each.source != "parent_pipeline"
            if each.ref.startswith(prefix) or (each.ref == self.branch and each.sha in heads)
        ]
        return sorted(pipelines, key=lambda each: (each.source != "merge_request_event", -each.id))

    def get_detailed_status(self):
        if self.merge_status in ("unchecked", "checking"):
            return self.merge_status
        threads = [notes for notes in self.discussions.values() if not notes[0].extra["resolved"]]
        pipeline = next((each for each in self.list_pipelines() if each.sha == self.head), None)
        needs_ci = self.settings.get("only_allow_merge_if_pipeline_succeeds")
        failures = {
            "not_open": self.issuable.state != "opened",
            "draft_status": self.issuable.extra["draft"],
            "commits_status": self.head == self.versions[-1].base,
            "discussions_not_resolved": self.settings.get("only_allow_merge_if_all_discussions_are_resolved")
            and threads,
            "conflict": self.merge_status == "cannot_be_merged",
            "need_rebase": self.settings.get("merge_method") == "ff" and self.diverged_count,
            "ci_still_running": needs_ci and pipeline and pipeline.status == "running",
            "ci_must_pass": needs_ci and not (pipeline and pipeline.status == "success"),
        }
        return next((status for status, has_failed in failures.items() if has_failed), "mergeable")

    def merge(self, actor):
        files = self.repository.merge_files(self.target_tip, self.head)
        self.repository.set_tip(self.base, self.repository.write_commit(Commit((self.target_tip, self.head), files)))
        self.issuable.set_state(actor, "merged")
        self.refresh()

    def finish_rebase(self):
        self.is_rebasing = False
        if (files := self.repository.merge_files(self.target_tip, self.head)) is None:
            self.merge_error = "Rebase failed: resolve the conflicts locally."
        else:
            self.repository.set_tip(self.branch, self.repository.write_commit(Commit((self.target_tip,), files)))

    def add_system_note(self, actor, body):
        self.issuable.add_note(actor, body, system=True)

    def set_reviewers(self, actor, usernames):
        usernames = usernames if self.instance.is_paid else usernames[:1]
        changes = {
            "requested review from": [f"@{name}" for name in usernames if name not in self.reviewers],
            "removed review request for": [f"@{name}" for name in self.reviewers if name not in usernames],
        }
        self.reviewers = {name: self.reviewers.get(name, "unreviewed") for name in usernames}
        if body := " and ".join(f"{verb} {' and '.join(names)}" for verb, names in changes.items() if names):
            self.add_system_note(actor, body)
            self.issuable.update_fields(actor)
        self.refresh()

    def set_reviewer_state(self, username, state):
        if state == "requested_changes":
            self.add_system_note(username, "requested changes")
        if username in self.reviewers:
            self.reviewers[username] = state
            if state == "requested_changes":
                self.approvals.pop(username, None)

    def request_review_again(self, actor, username):
        suffix = " and removed approval" if self.approvals.pop(username, None) else ""
        self.reviewers[username] = "unreviewed"
        self.add_system_note(actor, f"requested review from @{username}{suffix}")

    def approve(self, username):
        self.refresh()
        assert username not in self.approvals, "GitLab offers only to revoke an existing approval"
        self.approvals[username] = self.instance.get_time()
        self.set_reviewer_state(username, "approved")
        self.add_system_note(username, "approved this merge request")

    def unapprove(self, username):
        del self.approvals[username]
        self.set_reviewer_state(username, "unapproved")
        self.add_system_note(username, "unapproved this merge request")

    def build_position(self, path, new_line=None, old_line=None):
        self.refresh()
        version = self.versions[-1]
        commits = {"base_sha": version.base, "start_sha": version.start, "head_sha": version.head}
        return commits | {
            "position_type": "text",
            "old_path": path,
            "new_path": path,
            "old_line": old_line,
            "new_line": new_line,
        }

    def is_in_diff(self, position):
        """A position names a line only if both of its numbers are right."""
        old_line = new_line = 0
        diffs = self.repository.compute_diffs(position["base_sha"], position["head_sha"])
        for text in diffs.get(position["new_path"], "").splitlines():
            if text.startswith("@@"):
                old_line, new_line = (int(number) - 1 for number in re.findall(r"[-+](\d+)", text))
                continue
            old_line, new_line = old_line + (text[0] != "+"), new_line + (text[0] != "-")
            numbers = None if text[0] == "+" else old_line, None if text[0] == "-" else new_line
            if numbers == (position.get("old_line"), position.get("new_line")):
                return True
        return False

    def start_thread(self, author, body, position):
        """Return the discussion's id."""
        thread = hashlib.sha1(str(self.instance.create_id("discussion")).encode()).hexdigest()
        self.discussions[thread] = []
        self.add_reply(thread, author, body, position | {"line_range": None})
        return thread

    def add_reply(self, thread, author, body, position=None, **fields):
        notes = self.discussions[thread]
        extra = {"position": position or notes[0].extra["position"], "commit_id": None, "suggestions": []}
        extra |= {"resolvable": True, "resolved": False, "resolved_by": None, "resolved_at": None}
        notes.append(note := self.issuable.add_note(author, body, type="DiffNote", extra=extra, **fields))
        return note
