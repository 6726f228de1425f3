"""The model vendors whose API keys the gateway recognises."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vendor:
    provider: str
    """The id in genai-prices, if it has one."""
    base_url: str
    key_variables: tuple[str, ...]
    """In order of precedence."""
    base_url_variables: tuple[str, ...]
    opencode_id: str | None
    key_header: str = "authorization"
    version_path: str = ""
    """What the vendor's own SDK appends to `base_url`, and the AI SDK in opencode expects as part of it."""


def _define_compatible_vendor(provider: str, prefix: str, base_url: str, opencode_id: str | None = None) -> Vendor:
    """Return a vendor with OpenAI's API. LiteLLM reads `{prefix}_API_BASE`."""
    base_url_variables = (f"{prefix}_BASE_URL", f"{prefix}_API_BASE")
    return Vendor(provider, base_url, (f"{prefix}_API_KEY",), base_url_variables, opencode_id or provider)


ANTHROPIC = Vendor(
    "anthropic",
    "https://api.anthropic.com",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    "anthropic",
    key_header="x-api-key",
    version_path="/v1",
)
OPENAI = Vendor(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY", "CODEX_API_KEY"),
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "openai",
)
GEMINI = Vendor(
    "google",
    "https://generativelanguage.googleapis.com",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
    ("GOOGLE_GEMINI_BASE_URL",),
    "google",
    key_header="x-goog-api-key",
    version_path="/v1beta",
)
VERTEX_EXPRESS = Vendor(
    "google",
    "https://aiplatform.googleapis.com",
    ("GOOGLE_API_KEY",),
    ("GOOGLE_VERTEX_BASE_URL",),
    None,
    key_header="x-goog-api-key",
)
"""Vertex AI with an API key. It takes `GOOGLE_API_KEY` from `GEMINI` when `GOOGLE_GENAI_USE_VERTEXAI` is set."""

VENDORS = (
    ANTHROPIC,
    OPENAI,
    GEMINI,
    _define_compatible_vendor("openrouter", "OPENROUTER", "https://openrouter.ai/api/v1"),
    _define_compatible_vendor("deepseek", "DEEPSEEK", "https://api.deepseek.com"),
    _define_compatible_vendor("mistral", "MISTRAL", "https://api.mistral.ai/v1"),
    _define_compatible_vendor("x-ai", "XAI", "https://api.x.ai/v1", "xai"),
    _define_compatible_vendor("together", "TOGETHER", "https://api.together.xyz/v1", "togetherai"),
    _define_compatible_vendor("fireworks", "FIREWORKS", "https://api.fireworks.ai/inference/v1", "fireworks-ai"),
    _define_compatible_vendor("moonshotai", "MOONSHOT", "https://api.moonshot.ai/v1"),
    Vendor("groq", "https://api.groq.com", ("GROQ_API_KEY",), ("GROQ_BASE_URL",), "groq", version_path="/openai/v1"),
    Vendor(
        "cerebras",
        "https://api.cerebras.ai",
        ("CEREBRAS_API_KEY",),
        ("CEREBRAS_BASE_URL",),
        "cerebras",
        version_path="/v1",
    ),
)
