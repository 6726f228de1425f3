"""Meters one model call, from its request to its cost."""

import time
from collections.abc import Mapping
from typing import Literal

from msgspec import structs

from runtime.domain.model.records import Spend
from runtime.domain.model.settings import ModelPrice
from runtime.domain.ports.gateway import ModelCall
from runtime.execution.gateway.metering.api_paths import classify_request
from runtime.execution.gateway.metering.documents import decode_document
from runtime.execution.gateway.metering.errors import ProviderError, classify_error, format_error_summary, parse_error
from runtime.execution.gateway.metering.estimates import (
    estimate_input_tokens,
    estimate_missing_usage,
    estimate_upper_bound,
)
from runtime.execution.gateway.metering.framing import BodySplitter
from runtime.execution.gateway.metering.pricing import PriceList
from runtime.execution.gateway.metering.readers import READERS
from runtime.execution.gateway.metering.request import ModelRequest, parse_request
from runtime.execution.gateway.metering.reset_times import find_retry_delay
from runtime.execution.gateway.metering.usage import BilledStep, Usage

Termination = Literal["complete", "aborted", "broken", "unreachable"]
"""`aborted`: the agent closed the connection. `broken`: the provider's failed after the request was sent."""

MAX_ERROR_BODY_SIZE = 64 * 1024


def open_meter(
    provider: str, method: str, target: str, body: bytes, prices: Mapping[str, ModelPrice]
) -> CallMeter | None:
    """Return the meter of a request, or None if it is free. Raise GatewayError if it must not be forwarded.

    `provider` is a genai-prices provider id, or any other name for a custom endpoint. `target` is the raw path and
    query after the provider's base URL. `prices` overrides the prices of the models that it names.
    """
    if (api := classify_request(method, target)) is None:
        return None
    return CallMeter(provider, parse_request(*api, body), prices)


class CallMeter:
    """Send `body` with `estimate` reserved, pass the reply to `start_reply` and `feed`, and then call `finish`."""

    def __init__(self, provider: str, request: ModelRequest, prices: Mapping[str, ModelPrice]) -> None:
        self._provider = provider
        self._request = request
        self._prices = PriceList(provider, request.shape, prices)
        self._splitter = BodySplitter()
        self._reader = READERS[request.shape]()
        self._status = 200
        self._headers: Mapping[str, str] = {}
        self._error_body = b""
        self.body = request.body
        self.estimate = self._price_step(BilledStep(estimate_upper_bound(request)))

    def start_reply(self, status: int, headers: Mapping[str, str]) -> None:
        """Record the reply's `status` and `headers`, whose names are in lower case."""
        self._status = status
        self._headers = headers

    def feed(self, chunk: bytes) -> None:
        """Read the next bytes of the reply's decoded body. No content makes this raise."""
        if self._status >= 300:
            self._error_body += chunk[: MAX_ERROR_BODY_SIZE - len(self._error_body)]
            return
        for source in self._splitter.split(chunk):
            self._read_document(source)

    def finish(self, termination: Termination, detail: str = "", seconds: float = 0) -> ModelCall:
        """Return the call's outcome and cost after `seconds`. `detail` describes an abnormal `termination`."""
        self._read_document(self._splitter.flush())
        reader = self._reader
        call = ModelCall(provider=self._provider, model=reader.model or self._request.model, outcome="ok")
        if termination == "unreachable":
            return structs.replace(call, outcome="outage", message=detail)
        if error := self._find_error():
            call = structs.replace(
                call,
                outcome=classify_error(error),
                message=format_error_summary(error),
                retry_after=find_retry_delay(error, self._headers, time.time()),
            )
            if not (reader.usage.budget_tokens or reader.steps or reader.output_length):
                return call
        elif termination != "complete" and not reader.is_final:
            call = structs.replace(call, outcome="aborted" if termination == "aborted" else "outage", message=detail)
        is_estimate = not reader.has_full_usage()
        active_seconds = (
            seconds if termination == "aborted" else 0
        )  # a broken call may have been idle until its timeout
        usage = self._estimate_usage(active_seconds, has_failed=error is not None) if is_estimate else reader.usage
        spend = sum(map(self._price_step, reader.steps), self._price_step(BilledStep(usage)))
        if self._provider == "openrouter" and reader.stated_usd and not self._prices.find_override(self._list_models()):
            spend = structs.replace(spend, usd=reader.stated_usd)
        return structs.replace(call, spend=spend, is_estimate=is_estimate)

    def _read_document(self, source: bytes) -> None:
        if source and (document := decode_document(source)):
            self._reader.read_document(document)

    def _find_error(self) -> ProviderError | None:
        if self._status < 300:
            return parse_error(self._status, self._reader.error, "") if self._reader.error else None
        splitter = BodySplitter()
        documents = map(decode_document, [*splitter.split(self._error_body), splitter.flush()])
        return parse_error(self._status, next(filter(None, documents), None), self._error_body.decode(errors="replace"))

    def _estimate_usage(self, seconds: float, *, has_failed: bool) -> Usage:
        reported = self._reader.usage
        if self._reader.has_invalid_count:
            input_tokens = max(reported.input_tokens, estimate_input_tokens(self._request))
            reported = structs.replace(reported, input_tokens=input_tokens)
        output_length = self._reader.output_length + self._splitter.dropped_size
        return estimate_missing_usage(self._request, reported, output_length, seconds, has_failed)

    def _list_models(self) -> list[str]:
        """Return the names of the call's model: the reported one, then the requested one."""
        return [name for name in (self._reader.model, self._request.model) if name]

    def _price_step(self, step: BilledStep) -> Spend:
        models = [step.model] if step.model and step.model != self._reader.model else self._list_models()
        reported = self._reader.price_context
        usd = self._prices.calculate_cost(step.usage, models, reported)
        # A tier that the reply does not confirm may raise the price, but never lower it.
        if (assumed := self._request.price_context | reported) != reported:
            usd = max(usd, self._prices.calculate_cost(step.usage, models, assumed))
        return Spend(usd=usd, tokens=step.usage.normalize().budget_tokens)
