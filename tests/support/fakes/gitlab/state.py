"""The fake's data, and the rules by which GitLab changes it. Tests act as people by calling these methods."""

from dataclasses import dataclass, field
from itertools import count

from tests.support.fakes.gitlab.quick_actions import extract_commands

SITE = "https://gitlab.example.org"
REPO = "acme/app"
GUEST, PLANNER, REPORTER, DEVELOPER, MAINTAINER, OWNER = 10, 15, 20, 30, 40, 50
TOUCH_INTERVAL = 60


@dataclass(eq=False)
class User:
    id: int
    username: str
    is_bot: bool = False
    state: str = "active"


@dataclass(eq=False)
class Label:
    id: int
    name: str
    created_at: float = 0
    updated_at: float = 0


@dataclass(eq=False)
class Note:
    id: int
    author: str
    body: str
    created_at: float
    updated_at: float
    system: bool = False
    internal: bool = False
    imported: bool = False
    type: str | None = None
    extra: dict = field(default_factory=dict)
    """Further properties of its payload, such as the `position` of a note on a diff."""


@dataclass(eq=False)
class LabelEvent:
    id: int
    actor: str
    label: Label
    action: str
    created_at: float


@dataclass(eq=False)
class Group:
    id: int
    path: str
    members: dict[str, int] = field(default_factory=dict)
    labels: list[Label] = field(default_factory=list)


@dataclass(eq=False, repr=False, kw_only=True)
class Issuable:
    """An issue or a merge request."""

    project: Project
    collection: str
    """`issues` or `merge_requests`."""
    id: int
    iid: int
    author: str
    title: str
    created_at: float
    updated_at: float
    description: str | None = None
    updated_by: str | None = None
    state: str = "opened"
    closed_at: float | None = None
    confidential: bool = False
    issue_type: str = "issue"
    moved_to_id: int | None = None
    parent: Issuable | None = None
    labels: list[Label] = field(default_factory=list)
    assignees: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    label_events: list[LabelEvent] = field(default_factory=list)
    extra: dict = field(default_factory=dict)
    """Further properties of its payload, such as the branches of a merge request."""

    @property
    def label_names(self):
        return sorted(label.name for label in self.labels)

    @property
    def comments(self):
        return [note for note in self.notes if not note.system]

    @property
    def instance(self):
        return self.project.instance

    def touch(self):
        """`ThrottledTouch`: `updated_at` stays if it is less than a minute old."""
        if (now := self.instance.get_time()) - self.updated_at > TOUCH_INTERVAL:
            self.updated_at = now

    def update_fields(self, actor, **fields):
        """`updated_at` moves only if a column changes, of which the last editor is one."""
        fields["updated_by"] = actor
        if any(getattr(self, name) != value for name, value in fields.items()):
            self.updated_at = self.instance.get_time()
        for name, value in fields.items():
            setattr(self, name, value)

    def edit_text(self, actor, **fields):
        """`CommonSystemNotesService`: if the edit checks a box, it gets no note "changed the description"."""
        old_title, old_description = self.title, self.description or ""
        self.update_fields(actor, **fields)
        if self.title != old_title:
            titles = [f'<code class="idiff">{title}</code>' for title in (old_title, self.title)]
            self.add_note(actor, f"<p>changed title from {' to '.join(titles)}</p>", system=True)
        if (description := self.description or "") != old_description:
            tasks = [line[6:] for line in description.splitlines() if line.startswith("- [x] ")]
            bodies = [
                f"marked the checklist item **{task}** as completed"
                for task in tasks
                if f"- [ ] {task}" in old_description.splitlines()
            ]
            for body in bodies or ["changed the description"]:
                self.add_note(actor, body, system=True)

    def set_state(self, actor, state):
        if state != self.state:
            self.update_fields(actor, state=state, closed_at=self.instance.get_time() if state == "closed" else None)

    def change_labels(self, actor, add=(), remove=()):
        """An unknown name in `add` creates a label. Names are case-sensitive."""
        labels = list(self.labels)
        for label in (self.project.find_label(name) or self.project.create_label(name) for name in add):
            if self.instance.is_paid and (scope := label.name.rpartition("::")[0]):
                labels = [each for each in labels if each.name.rpartition("::")[0] != scope]
            labels += [label] * (label not in labels)
        labels = [label for label in labels if label.name not in remove]
        changes = [(each, "add") for each in labels if each not in self.labels]
        changes += [(each, "remove") for each in self.labels if each not in labels]
        now = self.instance.get_time()
        self.label_events += [LabelEvent(self.instance.create_id("event"), actor, *each, now) for each in changes]
        self.labels = labels
        if changes:
            self.touch()
            self.update_fields(actor)

    def set_assignees(self, actor, usernames):
        """An account that cannot read the project is dropped. The Free tier keeps only the first."""
        usernames = [name for name in usernames if self.project.is_visible_to(name)]
        usernames = usernames if self.instance.is_paid else usernames[:1]
        added = [f"@{name}" for name in usernames if name not in self.assignees]
        removed = [f"@{name}" for name in self.assignees if name not in usernames]
        self.assignees = usernames
        parts = [
            f"{verb} {' and '.join(names)}"
            for verb, names in (("assigned to", added), ("unassigned", removed))
            if names
        ]
        if parts:
            self.add_note(actor, " and ".join(parts), system=True)
            self.update_fields(actor)

    def add_note(self, author, body, **fields):
        """Return the note, or None if `body` held only quick actions."""
        body = body if fields.get("system") else self.run_quick_actions(author, body)
        if not body:
            return None
        now = self.instance.get_time()
        self.notes.append(note := Note(self.instance.create_id("note"), author, body, now, now, **fields))
        self.touch()
        return note

    def edit_note(self, actor, note, body):
        body = self.run_quick_actions(actor, body)
        if not body:
            self.notes.remove(note)
            return None
        if body != note.body:
            note.body, note.updated_at = body, self.instance.get_time()
        self.touch()
        return note

    def run_quick_actions(self, actor, text):
        """Return `text` as GitLab stores it. Each command is logged in `Instance.quick_actions`."""
        text, commands = extract_commands(text)
        for name, argument in commands:
            self.instance.quick_actions.append((actor, name, argument))
            if name in ("close", "reopen"):
                self.set_state(actor, "closed" if name == "close" else "opened")
            elif name == "merge" and self.collection == "merge_requests":
                self.set_state(actor, "merged")
            elif name == "label":
                self.change_labels(actor, [argument.strip('~"')])
            elif name == "title":
                self.edit_text(actor, title=argument)
        return text


class Project:
    def __init__(self, instance, path, **settings):
        self.instance, self.path, self.id = instance, path, instance.create_id("project")
        self.created_at = instance.get_time()
        self.former_paths = []
        self.settings = {"visibility": "private", "archived": False, "issues_access_level": "enabled"} | settings
        """They override the properties of its payload."""
        self.members = {}
        """Access levels by username."""
        self.invited_members = {}
        """The same for the members of an invited group, whom the project's `permissions` do not show."""
        self.labels = []
        self.issues, self.merge_requests = {}, {}
        """By iid."""
        self.uploads = {}
        """Contents by `(secret, file name)`."""
        self._iids = {"issues": count(1), "merge_requests": count(1)}

    @property
    def web_url(self):
        return f"{self.instance.site}/{self.path}"

    @property
    def groups(self):
        return [group for group in self.instance.groups if self.path.startswith(f"{group.path}/")]

    def get_group_access(self, username):
        return max((group.members.get(username, 0) for group in self.groups), default=0)

    def get_access_level(self, username):
        return max(
            self.members.get(username, 0), self.invited_members.get(username, 0), self.get_group_access(username)
        )

    def is_visible_to(self, username):
        return self.settings["visibility"] != "private" or self.get_access_level(username) > 0

    def move_to(self, path):
        self.former_paths.append(self.path)
        self.path = path

    def list_labels(self):
        return [*self.labels, *(label for group in self.groups for label in group.labels)]

    def find_label(self, name):
        return next((label for label in self.list_labels() if label.name == name), None)

    def create_label(self, name, group=None):
        now = self.instance.get_time()
        (group or self).labels.append(label := Label(self.instance.create_id("label"), name, now, now))
        return label

    def edit_label(self, name, new_name=None):
        """Without `new_name`, it is a change of colour. No issue is touched, and no editor is recorded."""
        label = self.find_label(name)
        label.name, label.updated_at = new_name or name, self.instance.get_time()

    def create_issuable(self, collection, author, title, description=None, labels=(), assignees=(), **fields):
        now, iid = self.instance.get_time(), next(self._iids[collection])
        issuable = Issuable(
            project=self,
            collection=collection,
            id=self.instance.create_id(collection),
            iid=iid,
            author=author,
            title=title.strip(),
            created_at=now,
            updated_at=now,
            **fields,
        )
        getattr(self, collection)[iid] = issuable
        issuable.description = description and issuable.run_quick_actions(author, description)
        issuable.change_labels(author, labels)
        issuable.set_assignees(author, assignees)
        return issuable

    def create_issue(self, author, title, description=None, **fields):
        return self.create_issuable("issues", author, title, description, **fields)


class Instance:
    """It starts with the project `acme/app`, whose group has the Developer `agent` and the Owner `reviewer`."""

    def __init__(self, clock, site=SITE):
        self.clock, self.site = clock, site
        self.is_paid = False
        """Premium or Ultimate: scoped labels, several assignees, and blocking links."""
        self.users, self.groups, self.projects = {}, [], []
        self.links = []
        """`(source, target, link type)`, where the type is `relates_to` or `blocks`."""
        self.quick_actions = []
        """`(username, command, argument)` for each that ran."""
        self._ids = {}
        self._last_time = 0
        self.add_group("acme").members |= {"agent": DEVELOPER, "reviewer": OWNER}
        self.project = self.add_project(REPO)
        for username in ("agent", "reviewer"):
            self.get_user(username)

    def get_time(self):
        """Return a time in whole milliseconds that is later than every earlier one."""
        self._last_time = round(max(self._last_time + 0.001, self.clock()), 3)
        return self._last_time

    def create_id(self, table):
        return next(self._ids.setdefault(table, count(100 * (len(self._ids) + 1))))

    def get_user(self, username):
        """An account exists once it is named."""
        if username not in self.users:
            self.users[username] = User(self.create_id("user"), username)
        return self.users[username]

    def find_user(self, user_id):
        return next((user for user in self.users.values() if user.id == user_id), None)

    def add_group(self, path):
        self.groups.append(group := Group(self.create_id("group"), path))
        return group

    def add_project(self, path, **settings):
        if self.find_group(namespace := path.rpartition("/")[0]) is None and namespace not in self.users:
            self.add_group(namespace)
        self.projects.append(project := Project(self, path, **settings))
        return project

    def find_group(self, name):
        return next((group for group in self.groups if name.lower() in (group.path.lower(), str(group.id))), None)

    def find_project(self, name):
        """`name` is an id or a path. A former path leads to its project, until another takes it."""
        current = (each for each in self.projects if name.lower() in (each.path.lower(), str(each.id)))
        return next(current, None) or next((each for each in self.projects if name in each.former_paths), None)
