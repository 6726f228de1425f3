"""Checks that the adapter decodes GitLab's replies, with each optional property present, absent and null.

`tests.support.fakes.decoding` records what a scenario decodes. The variants come from the fake's whole payloads, or
from GitLab's OpenAPI file, which no package registry has.
"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
import yaml

from tests.support import components
from tests.support.fakes import openapi
from tests.support.fakes.decoding import Recording
from tests.support.fakes.gitlab.routing import ROUTES, find_route


class FakeRoutes:
    """Stands in for a schema in `record_decoding`. A route's template is the name of its function in the fake."""

    def find_route(self, request):
        if request.path == "/api/graphql":
            return openapi.Route("graphql", {}, {}, [])
        found = find_route(request.method, request.path.removeprefix("/api/v4/"))
        return found and openapi.Route(found[0].__name__, {}, {}, [])


def list_route_names(*module_names):
    functions = [(method, function) for method, _, function in ROUTES]
    return [f"{method} {each.__name__}" for method, each in functions if each.__module__.endswith(module_names)]


def list_variants(value, required):
    """Yield a description and a copy of `value` for each nested property that is not `required`: absent, then null."""
    if isinstance(value, list):
        for index, element in enumerate(value[:2]):
            for description, variant in list_variants(element, required):
                yield description, [*value[:index], variant, *value[index + 1 :]]
    elif isinstance(value, dict):
        for name, child in value.items():
            if name not in required:
                yield f"{name} is absent", {key: each for key, each in value.items() if key != name}
                yield f"{name} is null", value | {name: None}
            for description, variant in list_variants(child, required):
                yield f"{name}.{description}", value | {name: variant}


def check_recorded_variants(recording, translators, required):
    """Decode and translate every variant of each recorded reply, and return their number."""
    failures, variant_count = [], 0
    for (route, _), replies in recording.shapes.items():
        for shape, reply in replies.items():
            for description, variant in list_variants(msgspec.json.decode(reply.body), required):
                variant_count += 1
                try:
                    Recording.translate_reply(
                        route, replace(reply, body=msgspec.json.encode(variant)), shape, translators
                    )
                except Exception as error:
                    failures.append(f"{route} as {shape}, where {description}: {error!r}")
    assert not failures and not recording.unknown_routes, "\n".join([*failures, *recording.unknown_routes])
    return variant_count


def _build_reference(entity):
    return {"$ref": f"#/definitions/API_Entities_{entity}"}


def _build_array(items):
    return {"type": "array", "items": items}


_INTEGER, _BOOLEAN = {"type": "integer"}, {"type": "boolean"}
_TIME = {"type": "string", "format": "date-time"}
_PROPERTY_CORRECTIONS = {
    **dict.fromkeys(("access_level", "user_notes_count", "moved_to_id", "project_id", "id"), _INTEGER),
    **dict.fromkeys(("imported", "system", "internal", "confidential"), _BOOLEAN),
    **dict.fromkeys(("scopes", "labels"), _build_array({"type": "string"})),
    **dict.fromkeys(("created_at", "updated_at"), _TIME),
    "assignees": _build_array(_build_reference("UserBasic")),
}
"""The file gives the type `string` to a property that its entity does not document, and omits some arrays."""
_CORRECTED_ENTITIES = (
    *("Issue", "RelatedIssue", "MergeRequest", "MergeRequestBasic", "Note", "Member", "ProjectAccess", "GroupAccess"),
    *("PersonalAccessToken", "PersonalAccessTokenWithLastUsedIps"),
)


def _list_missing_responses(label):
    """Return the bodies of the routes that the file lacks or does not mark as lists. `label` is a JSON schema."""
    event = {"user": _build_reference("UserBasic"), "label": label, "action": {"enum": ["add", "remove"]}}
    event = {"properties": event | {"id": {"type": "integer"}, "created_at": _TIME}, "required": ["created_at"]}
    responses = {
        ("get", "user"): _build_reference("UserPublic"),
        ("get", "users"): _build_array(_build_reference("UserBasic")),
        ("get", "projects/{id}/labels"): _build_array(label),
    }
    for name, entity, iid in (("issues", "Issue", "{issue_iid}"), ("merge_requests", "MergeRequestBasic", "{iid}")):
        responses |= {
            ("get", f"{parent}/{{id}}/{name}"): _build_array(_build_reference(entity))
            for parent in ("projects", "groups")
        }
        path, note = f"projects/{{id}}/{name}/{iid}", _build_reference("Note")
        responses |= {("get", f"{path}/notes"): _build_array(note), ("post", f"{path}/notes"): note}
        responses |= {("put", f"{path}/notes/{{note_id}}"): note}
        responses |= {("get", f"{path}/resource_label_events"): _build_array(event)}
    return responses


_FORGE_FLAGS = [
    "merge_pipelines_enabled",
    "merge_trains_enabled",
    "allow_collaboration",
    "draft",
    "has_conflicts",
    "merge_when_pipeline_succeeds",
    "squash_on_merge",
    "rebase_in_progress",
    "resolved",
]


def _correct_forge_routes(document):
    """Apply the same kinds of corrections to merge requests, reviews and pipelines."""
    corrections = dict.fromkeys(_FORGE_FLAGS, _BOOLEAN)
    corrections |= dict.fromkeys(("source_project_id", "target_project_id", "diverged_commits_count"), _INTEGER)
    corrections["reviewers"] = _build_array(_build_reference("UserBasic"))
    corrections["approved_by"] = _build_array(_build_reference("Approvals"))
    corrections["approved_at"] = _TIME
    for definition in document["definitions"].values():
        properties = definition.get("properties", {})
        properties |= {name: node for name, node in corrections.items() if name in properties}
    document["definitions"]["API_Entities_MergeRequestDiff"]["properties"] |= {"id": _INTEGER, "created_at": _TIME}
    position = {name: {"type": "string"} for name in ("base_sha", "head_sha", "old_path", "new_path")}
    position |= dict.fromkeys(("old_line", "new_line"), _INTEGER)
    document["definitions"]["API_Entities_Note"]["properties"]["position"] = {"properties": position}
    pipeline_path = "/api/v4/projects/{id}/pipelines/{pipeline_id}"
    document["paths"].setdefault(f"{pipeline_path}/trigger_jobs", document["paths"][f"{pipeline_path}/bridges"])
    discussion = {"properties": {"id": {"type": "string"}, "notes": _build_array(_build_reference("Note"))}}
    discussion["required"] = ["id"]
    responses = {
        "discussions": _build_array(discussion),
        "discussions/{discussion_id}": discussion,
        "reviewers": _build_array(_build_reference("MergeRequestReviewer")),
        "commits": _build_array(_build_reference("Commit")),
        "pipelines": _build_array(_build_reference("Ci_PipelineBasic")),
    }
    for name, body in responses.items():
        path = f"/api/v4/projects/{{id}}/merge_requests/{{merge_request_iid}}/{name}"
        document["paths"].setdefault(path, {}).setdefault("get", {})["responses"] = {"200": {"schema": body}}


@cache
def load_schema():
    """Return `doc/api/openapi/openapi_v2.yaml` of a checkout of GitLab, corrected by its Grape entities."""
    path = Path(os.environ.get("BOARDMATE_TEST_GITLAB_SPEC") or components.report_missing("BOARDMATE_TEST_GITLAB_SPEC"))
    document = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    for entity in _CORRECTED_ENTITIES:
        properties = document["definitions"].get(f"API_Entities_{entity}", {}).get("properties", {})
        properties |= {name: node for name, node in _PROPERTY_CORRECTIONS.items() if name in properties}
    label = openapi.read_document(path.parents[3] / "spec/fixtures/api/schemas/public_api/v4/label_basic.json")
    for (method, route), body in _list_missing_responses(label).items():
        operation = document["paths"].setdefault(f"/api/v4/{route}", {}).setdefault(method, {})
        operation["responses"] = {"201" if method == "post" else "200": {"schema": body}}
    _correct_forge_routes(document)
    return openapi.Schema(document, base="")
