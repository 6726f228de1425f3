"""The fake's routes for branches, statuses, check runs and Actions."""

import re
from base64 import encodebytes

from tests.support.fakes.github.routes import HttpError, Routes
from tests.support.fakes.server import Response

_JOB_FIELDS = ("id", "name", "head_sha", "status", "conclusion", "started_at", "completed_at")


class CheckRoutes(Routes):
    def resolve_commit(self, ref):
        return ref if re.fullmatch("[0-9a-f]{40}", ref) else self.repo.get_tip(ref)

    def list_latest_check_runs(self, commit):
        runs = [run for run in self.repo.runs if run["head_sha"] == commit]
        return list({(run["check_suite"]["id"], run["name"]): run for run in runs}.values())[::-1]

    def repos_get_commit(self):
        return self.repo.build_payload("commit", sha=self.resolve_commit(self.path_arguments["ref"]))

    def repos_get_branch(self):
        name, contexts = self.path_arguments["branch"], self.repo.required_contexts
        branch = self.repo.build_payload("branch-with-protection", name=name, protected=bool(contexts))
        checks = {"contexts": contexts, "checks": [{"context": context, "app_id": None} for context in contexts]}
        checks["enforcement_level"] = "non_admins" if contexts else "off"
        return branch | {
            "commit": branch["commit"] | {"sha": self.resolve_commit(name)},
            "protection": {"enabled": bool(contexts), "required_status_checks": checks},
        }

    def repos_get_branch_rules(self):
        return self.paginate(self.repo.rules)

    def repos_get_content(self):
        if (content := self.repo.files.get(self.path_arguments["path"])) is None:
            raise HttpError
        return self.repo.build_payload("content-file", content=encodebytes(content).decode())

    def repos_get_combined_status_for_ref(self):
        commit = self.resolve_commit(self.path_arguments["ref"])
        latest = {status["context"]: status for sha, status in self.repo.statuses if sha == commit}
        states = {status["state"] for status in latest.values()}
        state = "failure" if states & {"failure", "error"} else "success" if states == {"success"} else "pending"
        extra_fields = self.repo.build_payload("combined-commit-status", sha=commit, state=state)
        del extra_fields["statuses"], extra_fields["total_count"]
        return self.paginate(list(latest.values()), rows_key="statuses", **extra_fields)

    def checks_list_for_ref(self):
        commit = self.resolve_commit(self.path_arguments["ref"])
        return self.paginate(self.list_latest_check_runs(commit), rows_key="check_runs")

    def checks_get(self):
        return next(run for run in self.repo.runs if run["id"] == int(self.path_arguments["check_run_id"]))

    def checks_list_annotations(self):
        return self.paginate(self.repo.annotations[int(self.path_arguments["check_run_id"])])

    def actions_list_workflow_runs_for_repo(self):
        rows = [run for run in self.repo.workflows if run["head_sha"] == self.query["head_sha"]]
        rows = [run for run in rows if self.query.get("event", run["event"]) == run["event"]]
        return self.paginate(rows[::-1], rows_key="workflow_runs")

    def actions_list_jobs_for_workflow_run(self):
        (workflow,) = (run for run in self.repo.workflows if run["id"] == int(self.path_arguments["run_id"]))
        jobs = [
            self.repo.build_payload("job", **{key: run[key] for key in _JOB_FIELDS})
            for run in self.list_latest_check_runs(workflow["head_sha"])
            if run["check_suite"]["id"] == workflow["check_suite_id"]
        ]
        return self.paginate(jobs, rows_key="jobs")

    def actions_download_job_logs_for_workflow_run(self):
        if int(self.path_arguments["job_id"]) not in self.repo.logs:
            raise HttpError(410, "Gone")
        return Response(302, None, {"location": f"{self.repo.log_store}/{self.path_arguments['job_id']}"})
