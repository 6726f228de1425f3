"""The usage of a call, in terms that are the same for every API."""

from msgspec import Struct, structs

_RUNNING_TOTALS = ("output_tokens", "output_audio_tokens", "output_image_tokens", "web_searches", "storage_searches")


class Usage(Struct, frozen=True, kw_only=True):
    input_tokens: int = 0
    """The whole prompt, including cache reads, cache writes and audio."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    """Includes `cache_write_1h_tokens`."""
    cache_write_1h_tokens: int = 0
    input_audio_tokens: int = 0
    output_tokens: int = 0
    """Includes reasoning, audio and images."""
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    web_searches: int = 0
    storage_searches: int = 0

    @property
    def budget_tokens(self) -> int:
        """The tokens that count against a budget."""
        return self.input_tokens - self.cache_read_tokens + self.output_tokens

    def merge_report(self, later: Usage) -> Usage:
        """Return the usage after the `later` report of the same call.

        Providers correct the prompt's counts downwards, so the last that is stated wins. Other counts only grow.
        """
        return structs.replace(
            later if later.input_tokens else self,
            **{name: max(getattr(self, name), getattr(later, name)) for name in _RUNNING_TOTALS},
        )

    def subtract(self, other: Usage) -> Usage:
        """Return the part of each count that `other` does not cover."""
        return Usage(**{name: max(0, count - getattr(other, name)) for name, count in structs.asdict(self).items()})

    def normalize(self) -> Usage:
        """Return this usage with no part larger than its total. An impossible discount is dropped."""
        cache_read = self.cache_read_tokens if self.cache_read_tokens <= self.input_tokens else 0
        cache_write = min(self.cache_write_tokens, self.input_tokens - cache_read)
        output_image = min(self.output_image_tokens, self.output_tokens)
        return structs.replace(
            self,
            cache_read_tokens=cache_read,
            cache_write_tokens=cache_write,
            cache_write_1h_tokens=min(self.cache_write_1h_tokens, cache_write),
            input_audio_tokens=min(self.input_audio_tokens, self.input_tokens - cache_read - cache_write),
            output_image_tokens=output_image,
            output_audio_tokens=min(self.output_audio_tokens, self.output_tokens - output_image),
        )


class BilledStep(Struct, frozen=True):
    """A part of a call that is priced separately, such as a compaction or an advisor's answer."""

    usage: Usage
    model: str | None = None
    """None for the call's own model."""
