"""The base class and payloads that the adapters for code forges (Forgejo, GitHub, GitLab) share.

It owns no stored state. It imports only `runtime.api`, and never an adapter.

| Module | Holds |
| --- | --- |
| `repository` | `RepositoryApi`: requests to one repository, on which every verb is built |
| `access`, `labels`, `issues`, `pulls` | The verbs on each resource, as far as they are the same on every forge |
| `options` | `repo` and `coordination_repo`, which select one repository or an organisation |
| `organisation`, `router` | The client of several repositories, which passes each verb to the client of one |
| `directory`, `member`, `qualifier` | Its list of repositories, the client of each, and the ids that tell them apart |
| `logs`, `review_text`, `cache` | The end of an Actions job's log, comments outside a diff, and a bounded cache |
| `payloads` | GitHub-style JSON, which Forgejo also uses, and its conversion to the domain model |

To add a forge verb:

1. Declare it in `runtime/domain/ports/forge.py`, in a new protocol if third-party forges may lack it.
2. Add it to `PullVerbs` in `pulls.py`, with the logic that forges share, or as an abstract method if there is none.
3. Put each forge's route, payload and quirks in `adapters/trackers/<forge>/`.
4. Route it in `organisation.py`.
5. If it writes, add an operation to `runtime/domain/model/writes.py` and `runtime/tracker/forge/sender.py`.

To add a forge, subclass `ForgeClient`, implement its abstract methods, and override each verb whose route differs.
If its pull request routes follow GitHub's, also subclass `GitHubStylePulls`.
"""

from adapters.forge.access import AccessVerbs
from adapters.forge.issues import IssueVerbs
from adapters.forge.labels import LabelVerbs
from adapters.forge.pulls import PullVerbs
from runtime.api import Cost, Relation

RELATIONS: tuple[Relation, ...] = ("blocks", "blocked-by")
UPDATE_COSTS = {"update": Cost(), **dict.fromkeys(("add_labels", "set_fields", "remove_label"), Cost(writes=1))}


class ForgeClient(AccessVerbs, IssueVerbs, LabelVerbs, PullVerbs):
    """The base class of a forge adapter's client."""
