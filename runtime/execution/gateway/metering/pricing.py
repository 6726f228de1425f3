"""Prices usage with the operator's `prices`, or else with the data that genai-prices bundles."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache

from msgspec import structs
lazy from genai_prices import data as price_data
lazy from genai_prices import types as price_types

from runtime.domain.model.settings import ModelPrice
from runtime.execution.gateway.metering.api_paths import ApiShape
from runtime.execution.gateway.metering.usage import Usage

_VENDORS: dict[ApiShape, str] = {
    "messages": "anthropic",
    "chat": "openai",
    "responses": "openai",
    "search": "openai",
    "gemini": "google",
}


def load_prices() -> None:
    """Import the price data and fill the caches, so that no call waits for them."""
    for provider in price_data.providers:
        _find_most_expensive_model(provider.id)
        _find_highest_search_fee(provider.id)
    PriceList("anthropic", "messages", {}).calculate_cost(Usage(input_tokens=1), [], {})


class PriceList:
    """The prices of one provider's models."""

    def __init__(self, provider: str, shape: ApiShape, overrides: Mapping[str, ModelPrice]) -> None:
        self._provider = provider
        self._vendor = _VENDORS[shape]
        self._overrides = overrides

    def calculate_cost(self, usage: Usage, models: Sequence[str], context: Mapping[str, str]) -> float:
        """Return the dollars that `usage` costs at the price of the first name in `models` that has one."""
        rates = self._find_model(models).get_prices(datetime.now(UTC), context)
        if override := self.find_override(models):
            rates = _convert_override(override, rates)
        if usage.web_searches and rates.web_searches_kcount is None:
            fee = _find_highest_search_fee(self._provider) or _find_highest_search_fee(self._vendor)
            rates = price_types.ModelPrice(**vars(rates) | {"web_searches_kcount": fee})
        # Each overlap of two counts must be stated, even if it is zero.
        counts = price_types.Usage(**structs.asdict(usage.normalize()), cache_audio_read_tokens=0)
        return float(rates.calc_price(counts)["total_price"])

    def find_override(self, models: Sequence[str]) -> ModelPrice | None:
        return next((self._overrides[name] for name in models if name in self._overrides), None)

    def _find_model(self, names: Sequence[str]) -> price_types.ModelInfo:
        for name in names:
            if model := _find_known_model(self._provider, self._vendor, name):
                return model
        model = _find_most_expensive_model(self._provider) or _find_most_expensive_model(self._vendor)
        assert model is not None
        return model


def _convert_override(override: ModelPrice, listed: price_types.ModelPrice) -> price_types.ModelPrice:
    """Return the token rates of `override`, with the search fees of `listed`."""
    rates = {f"{name}_mtok": Decimal(str(rate)) for name, rate in structs.asdict(override).items() if rate is not None}
    return price_types.ModelPrice(
        **rates, web_searches_kcount=listed.web_searches_kcount, storage_searches_kcount=listed.storage_searches_kcount
    )


@cache
def _find_provider(provider_id: str) -> price_types.Provider | None:
    return next((provider for provider in price_data.providers if provider.id == provider_id), None)


@lru_cache(maxsize=256)
def _find_known_model(provider_id: str, vendor_id: str, name: str) -> price_types.ModelInfo | None:
    """Look `name` up at its provider. For an unknown provider, look at the model's maker and then at `vendor_id`.

    So too for `vendor_id` itself, whose variables may point at a proxy that serves other makers' models.
    """
    name = name.lower().removeprefix("models/")
    candidates = [_find_provider(provider_id)]
    if candidates == [None] or provider_id == vendor_id:
        name = name.rpartition("/")[2]
        makers = [maker for maker in price_data.providers if maker.model_match and maker.model_match.is_match(name)]
        candidates += [*makers, _find_provider(vendor_id)]
    for provider in candidates:
        if provider and (model := provider.find_model(name, all_providers=price_data.providers)):
            return model
    return None


@cache
def _find_most_expensive_model(provider_id: str) -> price_types.ModelInfo | None:
    provider = _find_provider(provider_id)
    models = [model for model in provider.models if _sum_token_rates(model)] if provider else []
    return max(models, key=_sum_token_rates, default=None)


@cache
def _find_highest_search_fee(provider_id: str) -> Decimal | None:
    provider = _find_provider(provider_id)
    fees = [model.get_prices(datetime.now(UTC)).web_searches_kcount for model in provider.models] if provider else []
    return max((fee for fee in fees if isinstance(fee, Decimal)), default=None)


def _sum_token_rates(model: price_types.ModelInfo) -> Decimal:
    rates = model.get_prices(datetime.now(UTC))
    token_rates = (rates.input_mtok, rates.output_mtok)
    base_rates = [rate.base if isinstance(rate, price_types.TieredPrices) else rate for rate in token_rates]
    return sum(filter(None, base_rates), Decimal())
