"""The doctor's checks of the gateway: what an executor may reach, and whether its model calls are metered."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from runtime.cli.setup.findings import Report
from runtime.domain.model.records import Spend
from runtime.domain.model.settings import ExecutorSettings
from runtime.domain.ports.gateway import ModelCall
from runtime.execution.gateway.logins import list_login_hosts
from runtime.execution.gateway.providers import find_routes
from runtime.execution.names import format_names

MAX_REFUSED_HOSTS = 100


class RefusalCollector:
    """The `GatewayListener` of the doctor's processes. It lets no model call through."""

    def __init__(self) -> None:
        self._addresses: set[str] = set()

    def take_refused_hosts(self) -> list[str]:
        """Return the addresses that were refused since the last call."""
        addresses, self._addresses = sorted(self._addresses), set()
        return addresses

    async def reserve_call(self, call_id: str, estimate: Spend, has_login: bool = False) -> str | None:
        return "`boardmate doctor` makes no model calls"

    async def settle_call(self, call_id: str, call: ModelCall) -> None:
        """No call is ever reserved."""

    async def is_host_approved(self, host: str, port: int) -> bool:
        return False

    async def report_refusal(self, address: str, reason: str) -> None:
        if len(self._addresses) < MAX_REFUSED_HOSTS:
            self._addresses.add(address)


def describe_refusals(addresses: list[str]) -> str:
    """Return a sentence to append, which is empty if there are no `addresses`."""
    return f" Refused hosts: {format_names(addresses)}." if addresses else ""


def check_network(executor: ExecutorSettings, report: Report) -> None:
    subject, key = f"network {executor.name}", f"executors.{executor.name}"
    if executor.is_network_restricted:
        allowed = f", and {format_names(executor.allow_hosts)}" if executor.allow_hosts else ""
        report.add_ok(subject, f"It is restricted to the model and the hosts that `setup` uses{allowed}.")
    else:
        setting = "network" if executor.sandbox == "bubblewrap" else "sandbox"
        detail = "The fleet does not restrict it, so the agent may be able to send your code to any host."
        report.add_warning(subject, detail, f"Remove {key}.{setting}, and name extra hosts in `allow_hosts`.")


def check_metering(executor: ExecutorSettings, environment: Mapping[str, str], report: Report) -> None:
    """`environment` is what the executor's processes would get without a gateway."""
    subject, key = f"metering {executor.name}", f"executors.{executor.name}"
    routes = find_routes(environment)
    login_hosts = list_login_hosts(environment, (*executor.home_files, *executor.login_files))
    hosts = format_names(sorted({urlsplit(route.base_url).netloc.rpartition("@")[2] for route in routes}))
    metered = f"Model calls to {hosts} are metered at the gateway, which keeps the key."
    reported = "its cost is what the agent reports, and only the limits on runs and time bind one that reports nothing"
    fix = f"To have every call metered, name a model provider's API key in {key}.env"
    if routes and not login_hosts:
        report.add_ok(subject, metered)
    elif login_hosts:
        detail = f"The login for {format_names(login_hosts)} is not metered: {reported}."
        report.add_warning(subject, f"{metered} {detail}" if routes else detail, f"{fix}, in place of the login.")
    else:
        detail = f"The agent has no known model key, so it is not metered: {reported}."
        if executor.is_network_restricted:
            fix += f". For any other provider, add its host to {key}.allow_hosts, or the agent cannot reach it"
        report.add_warning(subject, detail, f"{fix}.")
