"""A scripted Actions runner. It reports logs and results to a real Gitea over the runner protocol, and runs no step."""

from tests.support.fleets import wait_until

TIME = "2027-01-02T13:00:00Z"


class ScriptedRunner:
    def __init__(self, repo):
        self._http, self._headers = repo.gitea.http, {}
        token = repo.call_api("POST", "actions/runners/registration-token", by="admin")["token"]
        runner = self._call("Register", name="scripted", token=token, labels=["host"])["runner"]
        self._headers = {"x-runner-uuid": runner["uuid"], "x-runner-token": runner["token"]}

    def _call(self, procedure, **fields):
        reply = self._http.post(f"/api/actions/runner.v1.RunnerService/{procedure}", json=fields, headers=self._headers)
        return reply.raise_for_status().json()

    def run_next_job(self, outcomes):
        """Wait for a job. `outcomes` maps its name to its result (SUCCESS, FAILURE or CANCELLED) and log lines."""
        task = wait_until(lambda: self._call("FetchTask").get("task"))
        result, lines = outcomes[task["context"]["job"]]
        self._call("UpdateLog", taskId=task["id"], rows=[{"time": TIME, "content": x} for x in lines], noMore=True)
        self._call("UpdateTask", state={"id": task["id"], "result": f"RESULT_{result}", "stoppedAt": TIME})
