"""One reader for each API shape. A reader takes the documents of a reply, streamed or not, and keeps their usage."""

from abc import ABC, abstractmethod
from collections import Counter

from msgspec import structs

from runtime.execution.gateway.metering.api_paths import ApiShape
from runtime.execution.gateway.metering.documents import Document, get_object, get_objects, get_text, measure_text
from runtime.execution.gateway.metering.request import MAX_MODEL_LENGTH
from runtime.execution.gateway.metering.usage import BilledStep, Usage

MAX_COUNT = 10**9
"""A larger count is lowered to this, which exceeds any budget and overflows nothing."""
MAX_STEP_COUNT = 200
"""Bounds the time that pricing one call takes."""


class ReplyReader(ABC):
    def __init__(self) -> None:
        self.model: str | None = None
        self.usage = Usage()
        """The call's usage, less that of `steps`."""
        self.steps: list[BilledStep] = []
        self.price_context: dict[str, str] = {}
        """The service tier and speed that the reply states."""
        self.stated_usd: float | None = None
        """The cost according to OpenRouter, which includes its routing and plugins."""
        self.output_length = 0
        """The characters generated so far, from which missing usage is estimated."""
        self.is_final = False
        """The document that ends the reply has arrived."""
        self.has_invalid_count = False
        self.error: Document | None = None
        """The document that reports a failure."""

    def read_document(self, document: Document) -> None:
        if document.get("error") or document.get("type") == "error":
            self.error = document
        self._read_content(document)

    def has_full_usage(self) -> bool:
        """Return True if the reply has ended with counts that can be charged as they are."""
        usages = [self.usage, *(step.usage for step in self.steps)]
        has_input = any(usage.input_tokens for usage in usages)
        has_output = any(usage.output_tokens for usage in usages) or not self.output_length
        return self.is_final and has_input and has_output and not self.has_invalid_count

    @abstractmethod
    def _read_content(self, document: Document) -> None: ...

    def _read_price_context(self, document: Document, name: str) -> None:
        if value := get_text(document, name):
            self.price_context[name] = value

    def _read_count(self, document: Document, name: str) -> int:
        value = document.get(name)
        if value is None:
            return 0
        if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
            return int(min(value, MAX_COUNT))
        self.has_invalid_count = True
        return 0


class MessagesReader(ReplyReader):
    """Anthropic Messages. `input_tokens` excludes both cache counts, and a delta omits what has not changed."""

    def __init__(self) -> None:
        super().__init__()
        self._first_report: Document = {}
        self._totals = Usage()
        self._iterations: list[Document] = []

    def _read_content(self, document: Document) -> None:
        match document.get("type"):
            case "message_start":
                self._read_message(get_object(document, "message"))
            case "content_block_delta":
                self.output_length += measure_text(get_object(document, "delta") | {"type": None})
            case _:
                self._read_message(document)
                self.is_final |= "output_tokens" in get_object(document, "usage")

    def _read_message(self, message: Document) -> None:
        self.model = _get_model(message) or self.model
        self.output_length += measure_text(message.get("content"))
        if not (report := get_object(message, "usage")):
            return
        self._read_price_context(report, "speed")
        self._first_report = self._first_report or report
        if self._convert_usage(report).input_tokens:
            report = self._first_report | {name: value for name, value in report.items() if value is not None}
        self._totals = self._totals.merge_report(self._convert_usage(report))
        self._iterations = get_objects(report, "iterations")[:MAX_STEP_COUNT] or self._iterations
        self._split_totals()

    def _split_totals(self) -> None:
        """Price each iteration separately. The totals include only those that produced the message."""
        self.usage, self.steps = self._totals, []
        for iteration in self._iterations:
            usage = self._convert_usage(iteration)
            self.steps.append(BilledStep(usage, _get_model(iteration)))
            if iteration.get("type") in ("message", "fallback_message"):
                self.usage = self.usage.subtract(usage)

    def _convert_usage(self, report: Document) -> Usage:
        cache_read = self._read_count(report, "cache_read_input_tokens")
        cache_write = self._read_count(report, "cache_creation_input_tokens")
        return Usage(
            input_tokens=self._read_count(report, "input_tokens") + cache_read + cache_write,
            cache_read_tokens=cache_read,
            cache_write_tokens=cache_write,
            cache_write_1h_tokens=self._read_count(get_object(report, "cache_creation"), "ephemeral_1h_input_tokens"),
            output_tokens=self._read_count(report, "output_tokens"),
            web_searches=self._read_count(get_object(report, "server_tool_use"), "web_search_requests"),
        )


class OpenAiReader(ReplyReader):
    """In both of OpenAI's APIs, the input includes the cached tokens and the output includes the reasoning."""

    def _read_metadata(self, document: Document) -> None:
        self.model = _get_model(document) or self.model
        self._read_price_context(document, "service_tier")

    def _read_usage(self, report: Document, input_name: str, output_name: str) -> None:
        self.usage = self.usage.merge_report(self._convert_usage(report, input_name, output_name))
        cost = report.get("cost")
        # With the customer's own key for the upstream provider, `cost` is only a fee.
        if not report.get("is_byok") and isinstance(cost, float) and 0 < cost < MAX_COUNT:
            self.stated_usd = cost

    def _convert_usage(self, report: Document, input_name: str, output_name: str) -> Usage:
        input_details = get_object(report, f"{input_name}_details")
        output_details = get_object(report, f"{output_name}_details")
        input_tokens = self._read_count(report, input_name)
        # The compatible APIs of xAI and Google count reasoning only in the total.
        implied_output_tokens = self._read_count(report, "total_tokens") - input_tokens
        return Usage(
            input_tokens=input_tokens,
            cache_read_tokens=self._read_count(input_details, "cached_tokens"),
            cache_write_tokens=self._read_count(input_details, "cache_write_tokens"),
            input_audio_tokens=self._read_count(input_details, "audio_tokens"),
            output_tokens=max(self._read_count(report, output_name), implied_output_tokens),
            output_audio_tokens=self._read_count(output_details, "audio_tokens"),
            output_image_tokens=self._read_count(output_details, "image_tokens"),
        )


class ChatReader(OpenAiReader):
    """Chat Completions. Some servers send running totals in every chunk, so usage alone does not end the reply."""

    def __init__(self) -> None:
        super().__init__()
        self._is_generating = False

    def _read_content(self, document: Document) -> None:
        self._read_metadata(document)
        choices = get_objects(document, "choices")
        for choice in choices:
            length = measure_text((get_object(choice, "delta") or get_object(choice, "message")) | {"role": None})
            self.output_length += length
            if choice.get("finish_reason") or "delta" not in choice:
                self._is_generating = False
            elif length or not self.output_length:
                self._is_generating = True
                self.is_final = False
        if report := get_object(document, "usage") or get_object(get_object(document, "x_groq"), "usage"):
            self._read_usage(report, "prompt_tokens", "completion_tokens")
            self.is_final = not choices or not self._is_generating


class ResponsesReader(OpenAiReader):
    """Responses. The last event repeats the whole response, whether it is completed, incomplete or failed."""

    def _read_content(self, document: Document) -> None:
        self.output_length += len(get_text(document, "delta") or "")
        response = get_object(document, "response") or document
        self._read_metadata(response)
        if response.get("error"):
            self.error = response
        self.output_length = max(self.output_length, measure_text(response.get("output")))
        if report := get_object(response, "usage"):
            self._read_usage(report, "input_tokens", "output_tokens")
            self._read_tool_usage(response)
            self.is_final = response.get("status") not in ("queued", "in_progress")

    def _read_tool_usage(self, response: Document) -> None:
        tool_usage = get_object(response, "tool_usage")
        calls = Counter(
            get_text(item, "type")
            for item in get_objects(response, "output")
            if get_object(item, "action").get("type") not in ("open_page", "find_in_page")
        )
        searches = get_object(tool_usage, "web_search")
        self.usage = structs.replace(
            self.usage,
            web_searches=self._read_count(searches, "num_requests") if searches else calls["web_search_call"],
            storage_searches=calls["file_search_call"],
        )
        images = self._convert_usage(get_object(tool_usage, "image_gen"), "input_tokens", "output_tokens")
        if images.output_tokens:
            tools = [tool for tool in get_objects(response, "tools") if tool.get("type") == "image_generation"]
            self.steps = [BilledStep(images, _get_model(tools[0]) if tools else None)]


class GeminiReader(ReplyReader):
    """Gemini. The prompt includes the cached tokens; thoughts and the results of tools are counted apart."""

    def _read_content(self, document: Document) -> None:
        self.model = _get_model(document, "modelVersion") or self.model
        candidates = get_objects(document, "candidates")
        for candidate in candidates:
            self.output_length += measure_text(get_object(candidate, "content").get("parts"))
            self._read_searches(get_object(candidate, "groundingMetadata"))
        if candidates:
            self.is_final = all(candidate.get("finishReason") for candidate in candidates)
        elif get_object(document, "promptFeedback").get("blockReason"):
            self.is_final = True
        if report := get_object(document, "usageMetadata"):
            self.usage = self.usage.merge_report(self._convert_usage(report))
            if tier := get_text(report, "serviceTier") or get_text(report, "trafficType"):
                self.price_context["service_tier"] = tier.lower().removeprefix("on_demand_")

    def _read_searches(self, grounding: Document) -> None:
        if isinstance(queries := grounding.get("webSearchQueries"), list):
            # Gemini 2 bills each prompt that searches, and later models each query.
            is_billed_once = (self.model or "").startswith("gemini-2")
            self.usage = self.usage.merge_report(Usage(web_searches=len(queries[:1] if is_billed_once else queries)))

    def _convert_usage(self, report: Document) -> Usage:
        def count_modality(name: str, modality: str) -> int:
            details = [detail for detail in get_objects(report, name) if detail.get("modality") == modality]
            return sum(self._read_count(detail, "tokenCount") for detail in details)

        def add_counts(*names: str) -> int:
            return sum(self._read_count(report, name) for name in names)

        uncached_audio = count_modality("promptTokensDetails", "AUDIO") - count_modality("cacheTokensDetails", "AUDIO")
        return Usage(
            input_tokens=add_counts("promptTokenCount", "toolUsePromptTokenCount"),
            cache_read_tokens=add_counts("cachedContentTokenCount"),
            input_audio_tokens=max(0, uncached_audio),
            output_tokens=add_counts("candidatesTokenCount", "thoughtsTokenCount"),
            output_audio_tokens=count_modality("candidatesTokensDetails", "AUDIO"),
            output_image_tokens=count_modality("candidatesTokensDetails", "IMAGE"),
        )


class SearchReader(ReplyReader):
    """The search endpoint reports no usage."""

    def _read_content(self, document: Document) -> None:
        self.is_final = True


READERS: dict[ApiShape, type[ReplyReader]] = {
    "messages": MessagesReader,
    "chat": ChatReader,
    "responses": ResponsesReader,
    "gemini": GeminiReader,
    "search": SearchReader,
}


def _get_model(document: Document, name: str = "model") -> str | None:
    model = get_text(document, name)
    return model if model and len(model) <= MAX_MODEL_LENGTH and model.isprintable() else None
