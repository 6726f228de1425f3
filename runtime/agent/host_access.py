"""The hosts that people approved for an item, and those that the gateway refused to a run.

An approval is kept in the job and in the record of a comment. The comment outlasts the claim and the state directory.
"""

from runtime.agent.job_context import JobContext
from runtime.agent.job_messages import HostApproved
from runtime.agent.services import Services
from runtime.domain.model.records import Record
from runtime.domain.ports.gateway import UNLISTED_REASON
from runtime.domain.rules.hosts import WEB_PORTS, HostPattern
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text.formatting import mask_secrets, truncate_to_line

HOST_REFUSED = "host refused"
"""The `what` of a decision whose `why` is `HOST:PORT: REASON`."""
MAX_REFUSED_HOSTS = 20
"""The maximum number of refused hosts that are logged for one run."""


def approve_host(job_context: JobContext, host: str, approver: str) -> None:
    """Allow `host` for the item of `job_context`. Repeating this after a crash posts no second comment."""
    job_context.send(HostApproved(host))
    record = Record(key="", notice=True, approved_host=host)
    text = f"**Allowed for this item:** `{host}`, approved by {approver}."
    job_context.board.say(
        job_context.prefix,
        job_context.item_id,
        text,
        record,
        key=compute_write_key(job_context.key, "host", host),
        guard=job_context.build_guard(),
    )
    job_context.services.log_decision("host approved", f"{host}, by {approver}", job_context.key, job_context.prefix)


class RefusalLog:
    """Counts every connection that one run was refused, and logs each of the first hosts once."""

    def __init__(self, services: Services, key: str, prefix: str) -> None:
        self._services, self._key, self._prefix = services, key, prefix
        self._reasons: dict[str, str] = {}
        self._counter = services.metrics.refused_connections.labels(prefix)

    def add_refusal(self, address: str, reason: str) -> None:
        """`address` is the agent's text, and need not be a valid `HOST:PORT`."""
        services, key, prefix = self._services, self._key, self._prefix
        self._counter.inc()
        if len(self._reasons) > MAX_REFUSED_HOSTS:
            return
        address = truncate_to_line(mask_secrets(address, services.settings.secrets), 270).replace(" ", "_")
        is_logged, self._reasons[address] = address in self._reasons, reason
        if is_logged:
            return
        if len(self._reasons) > MAX_REFUSED_HOSTS:
            services.log_decision(
                "more hosts refused", f"only the first {MAX_REFUSED_HOSTS} of a run are listed", key, prefix
            )
        else:
            services.log_decision(HOST_REFUSED, f"{address}: {reason}", key, prefix)

    def find_permanent_reason(self, requested: HostPattern) -> str | None:
        """Return why the gateway refused `requested` to this run, if no approval would change that."""
        ports = WEB_PORTS if requested.port is None else (requested.port,)
        reasons = (self._reasons.get(str(HostPattern(requested.host, port))) for port in ports)
        return next((reason for reason in reasons if reason not in (None, UNLISTED_REASON)), None)
