"""The state of one of the fake's repositories, the actions of its users, and its JSON payloads."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha1
from itertools import count
from uuid import UUID
from zlib import crc32

REPO = "acme/app"
BASE = "/api/v3"
SITE = "http://github.invalid"
BOT_LOGIN = "boardmate[bot]"
COPILOT_LOGIN = "copilot-pull-request-reviewer[bot]"
HUNK = "@@ -8,2 +10,3 @@ def main():\n first\n+second\n third"
"""The change to `app.py`, which is in every pull request."""
EXAMPLE_SCHEMAS = (
    "branch-with-protection",
    "check-annotation",
    "check-run",
    "content-file",
    "diff-entry",
    "git-commit",
    "job",
    "minimal-repository",
    "pull-request",
    "pull-request-review",
    "pull-request-review-comment",
    "pull-request-simple",
    "workflow-run",
)


@dataclass
class PullState:
    branch: str
    base: str
    repo_id: int
    head: str
    merged_at: str | None = None
    merge_method: str | None = None
    mergeable: bool | None = None
    mergeable_state: str = "clean"
    draft: bool = False
    maintainer_can_modify: bool = False
    has_auto_merge: bool = False
    is_queued: bool = False
    is_stacked: bool = False
    reviewers: list = field(default_factory=list)
    teams: list = field(default_factory=list)
    resolved_threads: set = field(default_factory=set)


@dataclass(eq=False)
class Comment:
    id: int
    number: int
    user: str | None
    body: str
    created: float
    updated: float


@dataclass(eq=False)
class Issue:
    id: int
    number: int
    user: str
    title: str
    body: str | None
    created: float
    updated: float
    repo: str = REPO
    state: str = "open"
    state_reason: str | None = None
    labels: list = field(default_factory=list)
    assignees: list = field(default_factory=list)
    comments: list = field(default_factory=list)
    events: list = field(default_factory=list)
    blockers: list = field(default_factory=list)
    parent: Issue | None = None
    pull: PullState | None = None
    reviews: list = field(default_factory=list)
    inline: list = field(default_factory=list)


def format_timestamp(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def compute_sha(branch):
    return sha1(branch.encode()).hexdigest()


class Repository:
    def __init__(self, schema, clock, site=SITE, full_name=REPO, repository_id=100):
        self.schema, self.clock, self.id = schema, clock, repository_id
        self.settings = {"full_name": full_name, "default_branch": "main", "has_issues": True, "archived": False}
        self.settings |= {"private": False, "visibility": "public", "has_pull_requests": True}
        self.original_name = full_name
        self.has_app = True
        """Whether the app's installation includes it."""
        self.denied_operations = ()
        """Like that of `Service`, for this repository alone."""
        self.roles = {"agent": "write", "reviewer": "admin", "teammate": "write", "reader": "read"}
        self.labels = {}
        self.issues = {}
        self.comments = {}
        self.runs, self.statuses, self.workflows, self.logs = [], [], [], {}
        self.site = site
        self.annotations, self.files, self.uploads = {}, {}, {}
        self.pushes, self.commit_times, self.added_files = [], {}, {}
        self.tips = {}
        """The commit of each branch that has moved."""
        self.required_contexts, self.rules = [], []
        self.merge_methods, self.default_merge_method = {"merge", "squash", "rebase"}, "merge"
        self.has_drafts, self.has_merge_queue, self.requires_linear_history = True, False, False
        self.log_store = None
        """The URL of the server that holds the logs."""
        # Each object type has its own id sequence, as on GitHub.
        self._numbers, self._ids, self._comment_ids = count(1), count(2_000_000_000), count(3_000_000_000)
        self._review_ids = count(1000)
        self._base_payloads = {}

    @property
    def full_name(self):
        return self.settings["full_name"]

    @property
    def owner(self):
        return self.full_name.partition("/")[0]

    def create_sibling(self, full_name, repository_id):
        """Return another repository of the same server, with the same sequences of ids."""
        sibling = Repository(self.schema, self.clock, self.site, full_name, repository_id)
        sibling._ids, sibling._comment_ids, sibling._base_payloads = self._ids, self._comment_ids, self._base_payloads
        return sibling

    def rename(self, full_name):
        """Rename or transfer the repository."""
        self.settings["full_name"] = full_name
        for issue in self.issues.values():
            issue.repo = full_name

    def can_read(self, login):
        is_open_to_app = self.has_app or not self.settings["private"]
        return is_open_to_app if login == BOT_LOGIN else login in self.roles

    def can_write(self, login):
        return self.has_app if login == BOT_LOGIN else self.roles.get(login) in ("write", "admin")

    def create_issue(self, user, title, body=None, labels=(), assignees=()):
        issue = Issue(
            next(self._ids), next(self._numbers), user, title, body, self.clock(), self.clock(), self.full_name
        )
        self.issues[issue.number] = issue
        self.add_labels(issue, user, labels)
        self.assign_issue(issue, user, assignees)
        return issue

    def update_fields(self, issue, **fields):
        vars(issue).update(fields, updated=self.clock())

    def add_labels(self, issue, user, names):
        for name in [self.labels.setdefault(name.lower(), name) for name in names]:
            if name not in issue.labels:
                issue.labels.append(name)
                self._add_event(issue, user, "labeled", "labeled-issue-event", label={"name": name, "color": "ededed"})

    def remove_label(self, issue, user, name):
        issue.labels.remove(name)
        self._add_event(issue, user, "unlabeled", "unlabeled-issue-event", label={"name": name, "color": "ededed"})

    def assign_issue(self, issue, user, logins):
        for login in logins:
            if login not in issue.assignees:
                self._add_event(
                    issue, user, "assigned", "timeline-assigned-issue-event", assignee=self.render_user(login)
                )
        self.update_fields(issue, assignees=list(logins))

    def record_review_requests(self, issue, user, logins):
        for login in logins:
            accounts = {"review_requester": self.render_user(user), "requested_reviewer": self.render_user(login)}
            self._add_event(issue, user, "review_requested", "review-requested-issue-event", **accounts)

    def _add_event(self, issue, user, event, schema_name, **fields):
        self.update_fields(issue)
        timestamp = format_timestamp(self.clock())
        issue.events.append(
            self.build_payload(schema_name, event=event, actor=self.render_user(user), created_at=timestamp, **fields)
        )

    def add_comment(self, issue, user, body):
        comment = Comment(next(self._comment_ids), issue.number, user, body, self.clock(), self.clock())
        self.comments[comment.id] = comment
        issue.comments.append(comment)
        self.update_fields(issue)
        return comment

    def create_pull(self, user, branch, title="A change", body=None, base="main", repo_id=1, **fields):
        issue = self.create_issue(user, title, body)
        issue.pull = PullState(branch, base, repo_id, self.get_tip(branch), **fields)
        issue.events.append(self.build_payload("timeline-committed-event", event="committed", sha=compute_sha(branch)))
        self._record_push(issue.pull, "0" * 40, self.clock())
        return issue

    def get_tip(self, branch):
        return self.tips.get(branch, compute_sha(branch))

    def push_file(self, branch, path, text):
        """Add a commit that creates `path` to `branch`, and return it."""
        commit = self.tips[branch] = compute_sha(f"{branch} {next(self._ids)}")
        self.added_files.setdefault(branch, {})[path] = text
        for issue in self.issues.values():
            if issue.pull and issue.pull.branch == branch and issue.state == "open":
                before, issue.pull.head = issue.pull.head, commit
                self._record_push(issue.pull, before, self.clock())
                self.update_fields(issue)
        return commit

    def push_same_diff(self, issue, commit_time=None):
        """Rebase the pull request `issue`, or merge its base into it. As on GitHub, approvals move to the new head."""
        before, issue.pull.head = issue.pull.head, compute_sha(issue.pull.head)
        self.tips[issue.pull.branch] = issue.pull.head
        self._record_push(issue.pull, before, commit_time or self.clock())
        for review in issue.reviews:
            if review["state"] == "APPROVED":
                review["commit_id"] = issue.pull.head

    def _record_push(self, pull, before, commit_time):
        self.commit_times[pull.head] = commit_time
        if pull.repo_id == 1:
            fields = {"ref": f"refs/heads/{pull.branch}", "before": before, "after": pull.head}
            self.pushes.append(self.build_payload("activity", timestamp=format_timestamp(self.clock()), **fields))

    def submit_review(self, issue, user, state, body="", lines=(), *, commit=None, reply_to=None):
        """Each of `lines` is a path, a line and a text. They are dated one minute before the review."""
        review = {"id": next(self._review_ids), "state": state, "body": body, **self._render_author(user)}
        review |= {"commit_id": commit or issue.pull.head, "submitted_at": format_timestamp(self.clock())}
        for rows, schema_name, fields in (
            (issue.reviews, "pull-request-review", {}),
            (issue.events, "timeline-reviewed-event", {"event": "reviewed"}),
        ):
            rows.append(self.build_payload(schema_name, **review, **fields))
            if state == "PENDING":
                del rows[-1]["submitted_at"]
        timestamp = format_timestamp(self.clock() - 60)
        author = self._render_author(user)
        if user == COPILOT_LOGIN:
            author["user"]["login"] = "Copilot"
        for path, line, text in lines:
            fields = {"id": next(self._review_ids), "pull_request_review_id": review["id"], "body": text, "path": path}
            fields |= {"line": line, "original_line": line, "subject_type": "line" if line else "file"}
            fields |= {"in_reply_to_id": reply_to, "diff_hunk": HUNK if line else ""}
            payload = self.build_payload(
                "pull-request-review-comment", created_at=timestamp, updated_at=timestamp, **fields, **author
            )
            issue.inline.append({key: value for key, value in payload.items() if value is not None})
        self.update_fields(issue)

    def add_check_run(
        self, branch, name, conclusion, *, app="github-actions", suite=1, log=None, annotations=(), seconds=30, **output
    ):
        """A check run of the app `github-actions` is also a job of the workflow run that has `suite`."""
        run = self.build_payload(
            "check-run", id=next(self._ids), name=name, head_sha=self.get_tip(branch), conclusion=conclusion
        )
        output = {"title": None, "summary": None, "text": None, "annotations_count": len(annotations)} | output
        run |= {"status": "completed" if conclusion else "queued", "check_suite": {"id": suite}}
        run |= {"app": self.build_payload("integration", slug=app), "output": run["output"] | output}
        run["started_at"] = format_timestamp(self.clock() - seconds)
        run["completed_at"] = format_timestamp(self.clock()) if conclusion else None
        self.runs.append(run)
        self.annotations[run["id"]] = [
            self.build_payload(
                "check-annotation", path=".github", start_line=1, annotation_level="failure", message=text
            )
            for text in annotations
        ]
        if log is not None:
            self.logs[run["id"]] = log

    def add_workflow_run(self, branch, workflow, suite, event="push", conclusion="success"):
        fields = {"id": next(self._ids), "workflow_id": workflow, "check_suite_id": suite, "event": event}
        fields |= {"name": f"workflow {workflow}", "path": f".github/workflows/{workflow}.yml"}
        fields |= {"status": "completed" if conclusion else "in_progress", "conclusion": conclusion}
        self.workflows.append(self.build_payload("workflow-run", head_sha=self.get_tip(branch), **fields))

    def add_status(self, branch, context, state):
        status = self.build_payload("simple-commit-status", id=next(self._ids), context=context, state=state)
        self.statuses.append((self.get_tip(branch), status))

    def add_rule(self, rule_type, **parameters):
        """Add a rule to a ruleset that applies to every branch."""
        schema = self.schema.document["components"]["schemas"][f"repository-rule-{rule_type.replace('_', '-')}"]
        rule = {"type": rule_type, "ruleset_source_type": "Repository", "ruleset_source": REPO, "ruleset_id": 1}
        if parameters:
            rule["parameters"] = self.schema.build_minimal_value(schema["properties"]["parameters"]) | parameters
        self.rules.append(rule)

    def add_upload(self, content):
        """Return the link to a new private image."""
        self.uploads[name := str(UUID(int=next(self._ids)))] = content
        return f"{self.site}/user-attachments/assets/{name}"

    def build_payload(self, schema_name, /, **fields):
        """Start from the whole example in GitHub's file, if `EXAMPLE_SCHEMAS` has the schema."""
        if schema_name not in self._base_payloads:
            components = self.schema.document["components"]
            payload = self.schema.build_minimal_value(components["schemas"][schema_name] | {"nullable": False})
            if schema_name in EXAMPLE_SCHEMAS:
                examples = components["examples"]
                example = (examples.get(schema_name) or examples[f"{schema_name}-items"])["value"]
                payload |= example[0] if isinstance(example, list) else example
            self._base_payloads[schema_name] = payload
        return self._base_payloads[schema_name] | fields

    def render_user(self, login):
        return login and self.build_payload(
            "simple-user", id=crc32(login.encode()), login=login, type="Bot" if login.endswith("[bot]") else "User"
        )

    def _render_author(self, login):
        return {"user": self.render_user(login), "author_association": "MEMBER" if login in self.roles else "NONE"}

    def render_repository(self, schema_name, login):
        access = {"admin": False, "pull": True, "push": self.can_write(login) and login != BOT_LOGIN}
        example = {key: value for key, value in self.build_payload("minimal-repository").items() if value is not None}
        fields = {"id": self.id, "node_id": f"R_{self.id}", "name": self.full_name.partition("/")[2]}
        fields |= {"owner": self.render_user(self.owner), "permissions": access}
        return self.build_payload(schema_name, **example | fields | self.settings)

    def render_labels(self, names):
        return [self.build_payload("label", name=name) for name in names]

    def render_comment(self, comment):
        times = {"created_at": format_timestamp(comment.created), "updated_at": format_timestamp(comment.updated)}
        url = f"{SITE}{BASE}/repos/{self.full_name}/issues/{comment.number}"
        return self.build_payload(
            "issue-comment",
            id=comment.id,
            body=comment.body,
            issue_url=url,
            **times,
            **self._render_author(comment.user),
        )

    def render_issue(self, issue):
        open_count = sum(blocker.state == "open" for blocker in issue.blockers)
        summary = self.build_payload(
            "issue-dependencies-summary", blocked_by=open_count, total_blocked_by=len(issue.blockers)
        )
        links = dict.fromkeys(("url", "html_url", "diff_url", "patch_url"))
        links["merged_at"] = issue.pull and issue.pull.merged_at
        return self.build_payload(
            "issue",
            **{key: getattr(issue, key) for key in ("id", "number", "title", "state", "state_reason")},
            **self._render_author(issue.user),
            **({"pull_request": links} if issue.pull else {"issue_dependencies_summary": summary}),
            body=issue.body or None,
            repository_url=f"{SITE}{BASE}/repos/{issue.repo}",
            html_url=f"{SITE}/{issue.repo}/issues/{issue.number}",
            labels=self.render_labels(issue.labels),
            assignees=list(map(self.render_user, issue.assignees)),
            comments=len(issue.comments),
            created_at=format_timestamp(issue.created),
            updated_at=format_timestamp(issue.updated),
        )

    def render_pull(self, issue, schema_name="pull-request"):
        pull, payload = issue.pull, self.build_payload(schema_name)
        for side, branch, commit, repo_id in (
            ("head", pull.branch, pull.head, pull.repo_id),
            ("base", pull.base, compute_sha(pull.base), 1),
        ):
            repo = payload[side]["repo"] | {"id": repo_id, "clone_url": f"{self.site}/repo-{repo_id}.git"}
            payload[side] = payload[side] | {"ref": branch, "sha": commit, "repo": repo}
        auto_merge = self.build_payload("auto-merge") if pull.has_auto_merge else None
        payload |= {key: getattr(issue, key) for key in ("id", "number", "state", "title", "body")}
        payload |= {
            "node_id": f"PR_{self.id}_{issue.number}",
            "html_url": f"{SITE}/{self.full_name}/pull/{issue.number}",
        }
        payload |= {"auto_merge": auto_merge, "merged_at": pull.merged_at, "draft": pull.draft}
        payload["requested_reviewers"] = list(map(self.render_user, pull.reviewers))
        team_schema = "team-simple" if schema_name == "pull-request" else "team"
        payload["requested_teams"] = [self.build_payload(team_schema, slug=slug) for slug in pull.teams]
        payload["labels"] = self.render_labels(issue.labels)
        if pull.is_stacked:
            payload["stack"] = self.build_payload("pull-request-stack", size=2, position=2)
        if schema_name == "pull-request":
            payload |= {key: getattr(pull, key) for key in ("mergeable", "mergeable_state", "maintainer_can_modify")}
            payload["merged"] = pull.merged_at is not None
        return payload | self._render_author(issue.user)
