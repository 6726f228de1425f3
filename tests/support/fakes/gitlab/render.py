"""Whole payloads, with the properties that GitLab's Grape entities expose."""

from datetime import UTC, datetime

TIME_STATS = {"time_estimate": 0, "total_time_spent": 0, "human_time_estimate": None, "human_total_time_spent": None}
_FEATURES = [
    "repository",
    "merge_requests",
    "forking",
    "wiki",
    "builds",
    "snippets",
    "pages",
    "analytics",
    "container_registry",
    "security_and_compliance",
    "releases",
    "environments",
    "feature_flags",
    "infrastructure",
    "monitor",
    "model_experiments",
    "model_registry",
    "package_registry",
]
_PROJECT_TRUE = [
    "packages_enabled",
    "merge_requests_enabled",
    "wiki_enabled",
    "jobs_enabled",
    "snippets_enabled",
    "container_registry_enabled",
    "can_create_merge_request_in",
    "emails_enabled",
    "show_diff_preview_in_email",
    "shared_runners_enabled",
    "lfs_enabled",
    "public_jobs",
    "request_access_enabled",
    "remove_source_branch_after_merge",
    "printing_merge_request_link_enabled",
    "enforce_auth_checks_on_uploads",
    "warn_about_potentially_unwanted_characters",
    "autoclose_referenced_issues",
]
_PROJECT_FALSE = [
    "empty_repo",
    "resolve_outdated_diff_discussions",
    "service_desk_enabled",
    "emails_disabled",
    "only_allow_merge_if_pipeline_succeeds",
    "only_allow_merge_if_all_discussions_are_resolved",
]
_PROJECT_NULL = [
    "description",
    "avatar_url",
    "readme_url",
    "marked_for_deletion_at",
    "marked_for_deletion_on",
    "service_desk_address",
    "import_url",
    "import_type",
    "import_error",
    "ci_config_path",
    "allow_merge_on_skipped_pipeline",
    "merge_request_title_regex",
    "merge_request_title_regex_description",
    "suggestion_commit_message",
    "merge_commit_template",
    "squash_commit_template",
    "issue_branch_template",
    "max_artifacts_size",
]
_MERGE_REQUEST_NULL = [
    "merged_by",
    "merge_user",
    "merged_at",
    "merge_after",
    "merge_commit_sha",
    "squash_commit_sha",
    "should_remove_source_branch",
    "prepared_at",
]
_MERGE_REQUEST_FALSE = [
    "draft",
    "work_in_progress",
    "merge_when_pipeline_succeeds",
    "force_remove_source_branch",
    "squash",
    "squash_on_merge",
    "has_conflicts",
]


def format_time(unix_time):
    return unix_time and datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds").replace(
        "+00:00", "Z"
    )


def render_user(instance, username):
    user = instance.get_user(username)
    return {
        "id": user.id,
        "username": username,
        "public_email": None,
        "name": username.title(),
        "state": user.state,
        "locked": False,
        "avatar_url": f"{instance.site}/avatar.png",
        "web_url": f"{instance.site}/{username}",
    }


def render_current_user(instance, username):
    user, email, time = instance.get_user(username), f"{username}@example.org", format_time(instance.project.created_at)
    return (
        render_user(instance, username)
        | dict.fromkeys(("bio", "location", "linkedin", "twitter", "discord", "website_url", "github"), "")
        | dict.fromkeys(("job_title", "organization"), "")
        | dict.fromkeys(("pronouns", "work_information", "local_time"))
        | dict.fromkeys(("created_at", "last_sign_in_at", "confirmed_at", "current_sign_in_at"), time)
        | dict.fromkeys(("two_factor_enabled", "external", "private_profile", "is_followed"), False)
        | {"can_create_group": True, "can_create_project": True, "identities": [], "preferred_language": "en"}
        | {"bot": user.is_bot, "email": email, "commit_email": email, "last_activity_on": time[:10]}
        | {"theme_id": 3, "color_scheme_id": 1, "projects_limit": 100, "followers": 0, "following": 0}
    )


def render_label(label):
    return {
        "id": label.id,
        "name": label.name,
        "description": None,
        "description_html": "",
        "text_color": "#FFFFFF",
        "color": "#5b7fa6",
    }


def render_project(project, username=None):
    """With `username`, the payload has that account's `permissions`."""
    site, (namespace, _, name) = project.instance.site, project.path.rpartition("/")
    api_url, group = f"{site}/api/v4/projects/{project.id}", project.instance.find_group(namespace)
    payload = (
        dict.fromkeys(_PROJECT_TRUE, True)
        | dict.fromkeys(_PROJECT_FALSE, False)
        | dict.fromkeys(_PROJECT_NULL)
        | {f"{feature}_access_level": "enabled" for feature in _FEATURES}
        | dict.fromkeys(("created_at", "updated_at", "last_activity_at"), format_time(project.created_at))
        | {
            "id": project.id,
            "name": name,
            "name_with_namespace": project.path.replace("/", " / "),
            "path": name,
            "path_with_namespace": project.path,
            "default_branch": "main",
            "tag_list": [],
            "topics": [],
            "ssh_url_to_repo": f"git@gitlab.example.org:{project.path}.git",
            "http_url_to_repo": f"{project.web_url}.git",
            "web_url": project.web_url,
            "forks_count": 0,
            "star_count": 0,
            "namespace": {
                "id": group.id if group else 1,
                "name": namespace.rpartition("/")[2],
                "path": namespace.rpartition("/")[2],
                "kind": "group" if group else "user",
                "full_path": namespace,
                "parent_id": None,
                "avatar_url": None,
                "web_url": f"{site}/groups/{namespace}",
            },
            "container_registry_image_prefix": f"registry.example.org/{project.path}",
            "_links": {"self": api_url, "repo_branches": f"{api_url}/repository/branches"}
            | {key: f"{api_url}/{key}" for key in ("issues", "merge_requests", "labels", "events", "members")},
            "repository_object_format": "sha1",
            "issues_enabled": project.settings["issues_access_level"] != "disabled",
            "creator_id": 1,
            "import_status": "none",
            "open_issues_count": sum(issue.state == "opened" for issue in project.issues.values()),
            "description_html": "",
            "shared_with_groups": [],
            "merge_method": "merge",
            "squash_option": "default_off",
        }
        | project.settings
    )
    if username:
        levels = {"project_access": project.members.get(username), "group_access": project.get_group_access(username)}
        payload["permissions"] = {
            key: {"access_level": level, "notification_level": 3} if level else None for key, level in levels.items()
        }
    return payload


def render_issuable(issuable):
    project, instance, is_issue = issuable.project, issuable.instance, issuable.collection == "issues"
    reference = f"{'#' if is_issue else '!'}{issuable.iid}"
    assignees = [render_user(instance, name) for name in issuable.assignees]
    payload = {
        "id": issuable.id,
        "iid": issuable.iid,
        "project_id": project.id,
        "title": issuable.title,
        "description": issuable.description,
        "state": issuable.state,
        "created_at": format_time(issuable.created_at),
        "updated_at": format_time(issuable.updated_at),
        "closed_at": format_time(issuable.closed_at),
        "closed_by": None,
        "labels": issuable.label_names,
        "milestone": None,
        "assignees": assignees,
        "assignee": assignees[0] if assignees else None,
        "author": render_user(instance, issuable.author),
        "user_notes_count": len(issuable.comments),
        "upvotes": 0,
        "downvotes": 0,
        "discussion_locked": None,
        "web_url": f"{project.web_url}/-/{issuable.collection}/{issuable.iid}",
        "time_stats": TIME_STATS,
        "task_completion_status": {"count": 0, "completed_count": 0},
        "references": {"short": reference, "relative": reference, "full": f"{project.path}{reference}"},
        "imported": False,
        "imported_from": "none",
    }
    return payload | (_render_issue_fields if is_issue else _render_merge_request_fields)(issuable) | issuable.extra


def _render_issue_fields(issue):
    project_url = f"{issue.instance.site}/api/v4/projects/{issue.project.id}"
    url = f"{project_url}/issues/{issue.iid}"
    paid_fields = {"weight": None, "epic_iid": None, "epic": None, "iteration": None}
    return (paid_fields if issue.instance.is_paid else {}) | {
        "type": issue.issue_type.upper(),
        "issue_type": issue.issue_type,
        "merge_requests_count": 0,
        "due_date": None,
        "confidential": issue.confidential,
        "has_tasks": True,
        "task_status": "0 of 0 checklist items completed",
        "_links": {
            "self": url,
            "notes": f"{url}/notes",
            "award_emoji": f"{url}/award_emoji",
            "project": project_url,
            "closed_as_duplicate_of": None,
        },
        "severity": "UNKNOWN",
        "moved_to_id": issue.moved_to_id,
        "start_date": None,
        "blocking_issues_count": 0,
        "service_desk_reply_to": None,
    }


def _render_merge_request_fields(merge_request):
    return (
        dict.fromkeys(_MERGE_REQUEST_NULL)
        | dict.fromkeys(_MERGE_REQUEST_FALSE, False)
        | dict.fromkeys(("source_project_id", "target_project_id"), merge_request.project.id)
        | {"source_branch": f"branch-{merge_request.iid}", "target_branch": "main", "sha": "0" * 40, "reviewers": []}
        | {"merge_status": "can_be_merged", "detailed_merge_status": "mergeable", "reference": f"!{merge_request.iid}"}
        | {"blocking_discussions_resolved": True}
    )


def render_note(issuable, note):
    return {
        "id": note.id,
        "type": note.type,
        "body": note.body,
        "author": render_user(issuable.instance, note.author),
        "created_at": format_time(note.created_at),
        "updated_at": format_time(note.updated_at),
        "system": note.system,
        "noteable_id": issuable.id,
        "noteable_type": "Issue" if issuable.collection == "issues" else "MergeRequest",
        "project_id": issuable.project.id,
        "resolvable": False,
        "confidential": note.internal,
        "internal": note.internal,
        "imported": note.imported,
        "imported_from": "github" if note.imported else "none",
        "noteable_iid": issuable.iid,
        "commands_changes": {},
    } | note.extra
