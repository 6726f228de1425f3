"""The metrics that count events. `runtime.app.gauges` and `runtime.web.report_gauges` have the rest.

No label holds an item id or a user's text.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily

_DURATION_BUCKETS = (0.1, 0.5, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400, 7 * 86400)


def build_gauge(name: str, description: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"boardmate_{name}", description, labels=labels.split())
    for label_values, value in values.items():
        family.add_metric(label_values, float(value))
    return family


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="boardmate", registry=self.registry)
        self._by_name: dict[str, Counter | Gauge] = {}
        self.runs = self.counter("runs", "Agent runs that ended.", ["agent", "kind", "outcome"])
        self.usd = self.counter("spend_usd", "Dollars spent, as metered or else as reported.", ["agent"])
        self.tokens = self.counter(
            "tokens", "Tokens used, as metered or else as reported, without cache reads.", ["agent"]
        )
        self.model_calls = self.counter("model_calls", "Model calls that ended.", ["agent", "provider", "outcome"])
        self.refused_connections = self.counter("refused_connections", "Connections to refused hosts.", ["agent"])
        self.tracker_requests = self.counter("tracker_requests", "Tracker requests.", ["tracker", "method", "status"])
        self.writes = self.counter("writes", "Writes that left the outbox.", ["tracker", "outcome"])
        self.restarts = self.counter("actor_restarts", "Actor crashes.", ["kind"])
        self.cycles = self.counter("status_cycles", "Status cycles begun.", ["agent"])
        self.tracker_quota = self.gauge("tracker_quota_remaining", "What is left of the rate limit.", ["tracker"])
        self.run_time = self._create_histogram("run_seconds", "How long runs took.")
        self.claim_time = self._create_histogram("time_to_claim_seconds", "From seeing an offer to winning its claim.")
        self.person_time = self._create_histogram(
            "waiting_on_people_seconds", "Time parked, held or in review.", "phase"
        )

    def counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter:
        """Return the counter `boardmate_<name>_total`. A repeated call, as from a restarted actor, returns the same
        one.
        """
        if name not in self._by_name:
            self._by_name[name] = Counter(f"boardmate_{name}", meaning, labels, registry=self.registry)
        return cast(Counter, self._by_name[name])

    def gauge(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Gauge:
        if name not in self._by_name:
            self._by_name[name] = Gauge(f"boardmate_{name}", meaning, labels, registry=self.registry)
        return cast(Gauge, self._by_name[name])

    def _create_histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            f"boardmate_{name}", description, ["agent", *labels], buckets=_DURATION_BUCKETS, registry=self.registry
        )
