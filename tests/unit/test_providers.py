"""The gateway's routes, the environment that an agent gets, and the hosts that a login needs."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from genai_prices.data_snapshot import get_snapshot

from runtime.domain.errors import SettingsError
from runtime.domain.rules.hosts import parse_host_pattern
from runtime.execution.gateway.home_settings import (
    detect_agents,
    import_home_settings,
    list_settings_files,
    read_home_settings,
)
from runtime.execution.gateway.logins import list_login_hosts
from runtime.execution.gateway.metering import open_meter
from runtime.execution.gateway.offline_defaults import list_default_files, list_default_variables
from runtime.execution.gateway.providers import PLACEHOLDER_KEY, find_routes, redirect_environment
from runtime.execution.gateway.vendors import VENDORS

KEY, OTHER_KEY = "first-key-0123456789", "second-key-0123456789"
BEARER = {"authorization": f"Bearer {KEY}"}
GATEWAY, PROXY = "http://127.0.0.1:61080/secret", "https://llm.example.org"
CODEX, OPENCODE = "CODEX_CONFIG", "OPENCODE_CONFIG_CONTENT"


def configure_codex(**provider):
    return {CODEX: json.dumps({"model_providers": {"corp": provider}})}


def configure_opencode(name, provider=None, **options):
    return {OPENCODE: json.dumps({"provider": {name: {"options": options, **(provider or {})}}})}


def resolve_setting(environment, setting):
    """Return the upstream URL and headers for a client that reads its base URL at the dotted path `setting`."""
    name, *keys = setting.split(".")
    value = redirect_environment(environment, GATEWAY)[name]
    for index, key in enumerate(keys):
        value = (value if index else json.loads(value))[key]
    route_name, path = re.fullmatch(f"{GATEWAY}/([a-z0-9-]+)(.*)", value).groups()
    (route,) = (route for route in find_routes(environment) if route.name == route_name)
    return route.base_url + path, route.credentials


def get_opencode_setting(provider):
    return f"{OPENCODE}.provider.{provider}.options.baseURL"


@pytest.mark.parametrize(
    ("variable", "setting", "expected_url", "expected_headers"),
    [
        ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com", {"x-api-key": KEY}),
        ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "https://api.anthropic.com", BEARER),
        ("ANTHROPIC_API_KEY", get_opencode_setting("anthropic"), "https://api.anthropic.com/v1", {"x-api-key": KEY}),
        ("OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1", BEARER),
        ("OPENAI_API_KEY", f"{CODEX}.openai_base_url", "https://api.openai.com/v1", BEARER),
        ("CODEX_API_KEY", f"{CODEX}.openai_base_url", "https://api.openai.com/v1", BEARER),
        *(
            (variable, setting, f"https://generativelanguage.googleapis.com{path}", {"x-goog-api-key": KEY})
            for variable in ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY")
            for setting, path in (("GOOGLE_GEMINI_BASE_URL", ""), (get_opencode_setting("google"), "/v1beta"))
        ),
        ("OPENROUTER_API_KEY", get_opencode_setting("openrouter"), "https://openrouter.ai/api/v1", BEARER),
        ("DEEPSEEK_API_KEY", get_opencode_setting("deepseek"), "https://api.deepseek.com", BEARER),
        ("GROQ_API_KEY", get_opencode_setting("groq"), "https://api.groq.com/openai/v1", BEARER),
        ("GROQ_API_KEY", "GROQ_BASE_URL", "https://api.groq.com", BEARER),
        ("MISTRAL_API_KEY", get_opencode_setting("mistral"), "https://api.mistral.ai/v1", BEARER),
        ("XAI_API_KEY", get_opencode_setting("xai"), "https://api.x.ai/v1", BEARER),
    ],
)
def test_a_key_alone_gets_one_route_to_its_vendor(variable, setting, expected_url, expected_headers):
    environment = {variable: KEY}
    assert resolve_setting(environment, setting) == (expected_url, expected_headers)
    assert len(find_routes(environment)) == 1
    assert redirect_environment(environment, GATEWAY)[variable] == PLACEHOLDER_KEY
    assert KEY not in repr(find_routes(environment))


def test_each_vendor_has_its_id_and_host_in_the_price_list():
    patterns = {provider.id: provider.api_pattern for provider in get_snapshot().providers}
    assert [vendor for vendor in VENDORS if not re.match(patterns[vendor.provider], vendor.base_url)] == []


@pytest.mark.parametrize("vendor", VENDORS, ids=lambda vendor: vendor.provider)
def test_the_gateway_meters_the_path_that_opencode_calls(vendor):
    environment = {vendor.key_variables[0]: KEY}
    (route,) = find_routes(environment)
    path = resolve_setting(environment, get_opencode_setting(vendor.opencode_id))[0].removeprefix(route.base_url)
    operation = {"anthropic": "/messages", "google": "/models/a:generateContent"}.get(route.provider)
    assert open_meter(route.provider, "POST", path + (operation or "/chat/completions"), b'{"model": "a"}', {})


@pytest.mark.parametrize(
    ("base_url", "model", "expected_provider"),
    [
        ("https://api.deepseek.com/anthropic", "deepseek-v4-pro", "deepseek"),
        ("https://openrouter.ai/api", "anthropic/claude-haiku-4.5", "openrouter"),
        (PROXY, "gpt-5", "openai"),
    ],
)
def test_another_vendors_model_behind_a_base_url_variable_has_its_own_price(base_url, model, expected_provider):
    def estimate_cost(provider):
        body = json.dumps({"model": model, "max_tokens": 1000}).encode()
        return open_meter(provider, "POST", "/v1/messages", body, {}).estimate.usd

    (route,) = find_routes({"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": base_url})
    assert estimate_cost(route.provider) == estimate_cost(expected_provider)
    assert route.provider == ("anthropic" if base_url == PROXY else expected_provider)


def test_each_preset_gets_a_route():
    for path in (Path(__file__).parents[2] / "config/executors").glob("*.toml"):
        (table,) = tomllib.loads(path.read_text())["executors"].values()
        assert len(find_routes(dict.fromkeys(table["env"], KEY) | table["set_env"])) == 1, path.name


CONFIGURED_BASE_URLS = {
    "variable": ({"OPENAI_BASE_URL": f"{PROXY}/v1/"}, f"{CODEX}.openai_base_url"),
    "LiteLLM's variable": ({"OPENAI_API_BASE": f"{PROXY}/v1"}, "OPENAI_BASE_URL"),
    "Codex": ({CODEX: json.dumps({"openai_base_url": f"{PROXY}/v1"})}, "OPENAI_BASE_URL"),
    "Codex's provider": (
        configure_codex(base_url=f"{PROXY}/v1", env_key="OPENAI_API_KEY"),
        f"{CODEX}.model_providers.corp.base_url",
    ),
    "Codex's provider with the login": (
        configure_codex(base_url=f"{PROXY}/v1", requires_openai_auth=True),
        f"{CODEX}.model_providers.corp.base_url",
    ),
    "opencode": (configure_opencode("openai", baseURL=f"{PROXY}/v1"), "OPENAI_BASE_URL"),
    "opencode's api": (configure_opencode("openai", {"api": f"{PROXY}/v1"}), f"{OPENCODE}.provider.openai.api"),
    "opencode's reference": (
        configure_opencode("corp", baseURL="{env:URL}/v1", apiKey="{env:OPENAI_API_KEY}") | {"URL": PROXY},
        get_opencode_setting("corp"),
    ),
    "opencode's literal": (configure_opencode("corp", baseURL=f"{PROXY}/v1", apiKey=KEY), get_opencode_setting("corp")),
    "opencode's env": (
        configure_opencode("corp", {"env": ["OPENAI_API_KEY"]}, baseURL=f"{PROXY}/v1"),
        get_opencode_setting("corp"),
    ),
    "opencode's header": (
        configure_opencode("corp", baseURL=f"{PROXY}/v1", headers={"Authorization": "Bearer {env:OPENAI_API_KEY}"}),
        get_opencode_setting("corp"),
    ),
}


@pytest.mark.parametrize("case", CONFIGURED_BASE_URLS)
def test_a_key_with_a_configured_base_url_never_goes_to_the_vendor(case):
    variables, setting = CONFIGURED_BASE_URLS[case]
    environment = {"OPENAI_API_KEY": KEY, **variables}
    assert resolve_setting(environment, setting) == (f"{PROXY}/v1", BEARER)
    assert [route.base_url for route in find_routes(environment)] == [f"{PROXY}/v1"]
    for gateway_url in (GATEWAY, None):
        assert KEY not in str(redirect_environment(environment, gateway_url))


@pytest.mark.parametrize(
    ("variables", "expected_sdk_url", "expected_opencode_url"),
    [
        ({"ANTHROPIC_BASE_URL": f"{PROXY}/claude"}, f"{PROXY}/claude", f"{PROXY}/claude/v1"),
        ({"ANTHROPIC_BASE_URL": f"{PROXY}/v1"}, f"{PROXY}/v1", f"{PROXY}/v1"),
        (configure_opencode("anthropic", baseURL=f"{PROXY}/v1"), PROXY, f"{PROXY}/v1"),
        (configure_opencode("anthropic", baseURL=f"{PROXY}/claude"), f"{PROXY}/claude", f"{PROXY}/claude"),
    ],
)
def test_each_client_gets_the_version_path_that_it_expects(variables, expected_sdk_url, expected_opencode_url):
    environment = {"ANTHROPIC_API_KEY": KEY, **variables}
    assert resolve_setting(environment, "ANTHROPIC_BASE_URL")[0] == expected_sdk_url
    assert resolve_setting(environment, get_opencode_setting("anthropic"))[0] == expected_opencode_url


def test_two_keys_of_one_vendor_keep_their_own_base_urls():
    environment = {"OPENAI_API_KEY": KEY} | configure_opencode("openai", baseURL=PROXY, apiKey=OTHER_KEY)
    assert resolve_setting(environment, "OPENAI_BASE_URL") == ("https://api.openai.com/v1", BEARER)
    assert resolve_setting(environment, get_opencode_setting("openai")) == (
        PROXY,
        {"authorization": f"Bearer {OTHER_KEY}"},
    )


def test_codex_prefers_its_own_key_variable():
    environment = {"CODEX_API_KEY": KEY, "OPENAI_API_KEY": OTHER_KEY}
    assert resolve_setting(environment, f"{CODEX}.openai_base_url")[1] == BEARER
    assert "key-0123" not in str(redirect_environment(environment, GATEWAY))


def test_a_custom_provider_gets_the_header_of_its_sdk_and_a_url_safe_name():
    environment = configure_opencode("Our Proxy/2", {"npm": "@ai-sdk/anthropic"}, baseURL=PROXY, apiKey=KEY)
    (route,) = find_routes(environment)
    assert (route.name, route.provider, route.credentials) == ("our-proxy-2", "Our Proxy/2", {"x-api-key": KEY})


def test_keys_in_extra_headers_are_routed():
    claude = {"ANTHROPIC_BASE_URL": PROXY, "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: blue\napi-key: {KEY}"}
    codex = configure_codex(base_url=PROXY, env_http_headers={"api-key": "AZURE_KEY"}) | {"AZURE_KEY": KEY}
    for environment in (claude, codex):
        assert [route.credentials for route in find_routes(environment)] == [{"api-key": KEY}]
        assert KEY not in str(redirect_environment(environment, GATEWAY))
    assert (
        redirect_environment(claude, GATEWAY)["ANTHROPIC_CUSTOM_HEADERS"] == f"X-Team: blue\napi-key: {PLACEHOLDER_KEY}"
    )


def test_a_vertex_key_goes_to_vertex_only():
    environment = {"GOOGLE_API_KEY": KEY, "GOOGLE_GENAI_USE_VERTEXAI": "true"}
    assert resolve_setting(environment, "GOOGLE_VERTEX_BASE_URL")[0] == "https://aiplatform.googleapis.com"
    assert (len(find_routes(environment)), list_login_hosts(environment, [])) == (1, ())


@pytest.mark.parametrize(
    ("environment", "setting"),
    [
        ({"OPENAI_BASE_URL": "http://localhost:11434/v1"}, "OPENAI_BASE_URL"),
        (configure_codex(base_url="http://localhost:11434/v1"), f"{CODEX}.model_providers.corp.base_url"),
        (configure_opencode("ollama", baseURL="http://localhost:11434/v1"), get_opencode_setting("ollama")),
    ],
)
def test_a_local_model_needs_no_key(environment, setting):
    assert resolve_setting(environment, setting) == ("http://localhost:11434/v1", {})


@pytest.mark.parametrize(
    "environment",
    [
        {"PATH": "/bin", "ANTHROPIC_API_KEY": ""},
        {"CLAUDE_CODE_OAUTH_TOKEN": KEY},
        {"CLAUDE_CODE_OAUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": PROXY},
        {"ANTHROPIC_BASE_URL": "https://api.anthropic.com"},
        {OPENCODE: '{"model": "a/b"} // a comment'},
    ],
)
def test_an_environment_without_a_key_or_a_local_model_is_unchanged(environment):
    assert find_routes(environment) == ()
    assert redirect_environment(environment, GATEWAY) == environment


def test_a_key_is_replaced_in_other_variables_and_the_other_settings_are_kept():
    key = 'quoted"key-0123456789'
    config = '{"agent": {"build": {"steps": 100,},}, /* a comment */ "share": "http://a/*b*/,}"}'
    environment = {"ANTHROPIC_API_KEY": f"{key}\n", "COPY": key, "JSON": json.dumps([key]), OPENCODE: config}
    redirected = redirect_environment(environment, GATEWAY)
    assert (redirected["COPY"], json.loads(redirected["JSON"])) == (PLACEHOLDER_KEY, [PLACEHOLDER_KEY])
    assert json.loads(redirected[OPENCODE]) == {
        "agent": {"build": {"steps": 100}},
        "share": "http://a/*b*/,}",
        "provider": {"anthropic": {"options": {"baseURL": f"{GATEWAY}/anthropic/v1"}}},
    }


def test_a_short_key_is_replaced_only_where_it_is_configured():
    environment = configure_opencode("ollama", baseURL=PROXY, apiKey="ollama") | {"PATH": "/opt/ollama/bin"}
    redirected = redirect_environment(environment, GATEWAY)
    assert redirected["PATH"] == "/opt/ollama/bin"
    assert json.loads(redirected[OPENCODE])["provider"]["ollama"]["options"]["apiKey"] == PLACEHOLDER_KEY


def test_without_a_gateway_every_credential_is_removed():
    names = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "CORP_KEY", "COPY"]
    kept = {"NPM_TOKEN": OTHER_KEY, **configure_codex(base_url=PROXY, env_key="CORP_KEY")}
    assert redirect_environment(dict.fromkeys(names, KEY) | kept | {"GEMINI_API_KEY": "short"}, None) == kept


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        *(
            ({"OPENAI_BASE_URL": url}, "OPENAI_BASE_URL must be an http or https URL")
            for url in ("llm.example.org", "ftp://a", "http://", "http://a:99999", "http://[::1", "http://a/ b")
        ),
        ({"OPENAI_BASE_URL": f"https://me:{KEY}@a"}, "without a login"),
        ({"OPENAI_BASE_URL": f"https://a?key={KEY}"}, "without a login, query"),
        ({"OPENAI_API_KEY": f"{KEY}\nx"}, "OPENAI_API_KEY has a character"),
        ({CODEX: f'{{"key": "{KEY}"'}, "CODEX_CONFIG is not valid JSON"),
        ({CODEX: "[" * 100_000}, "CODEX_CONFIG is not valid JSON"),
        ({CODEX: "[]"}, "CODEX_CONFIG must be a JSON object"),
        ({CODEX: '{"model_providers": {"a": 1}}'}, "CODEX_CONFIG.model_providers.a must be a JSON object"),
        (configure_opencode("a", baseURL=1), "provider.a.options.baseURL must be a string"),
        (configure_opencode("a", {"env": "KEY"}, baseURL=PROXY), "provider.a.env must be a list"),
    ],
)
def test_an_unusable_setting_is_named_without_its_value(variables, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as caught:
        find_routes(variables)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("environment", "home_paths", "expected_hosts"),
    [
        ({"ANTHROPIC_API_KEY": KEY, "AWS_ACCESS_KEY_ID": KEY}, [".claude/settings.json", ".code"], ""),
        ({"CLAUDE_CODE_OAUTH_TOKEN": KEY}, [], "api.anthropic.com platform.claude.com"),
        (
            {"CLAUDE_CODE_OAUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": f"{PROXY}:8443/a"},
            [],
            "api.anthropic.com platform.claude.com llm.example.org:8443",
        ),
        ({}, ["./.claude/"], "api.anthropic.com platform.claude.com"),
        ({}, [".codex/auth.json"], "chatgpt.com auth.openai.com api.openai.com"),
        ({"OPENAI_API_KEY": KEY}, [".codex"], "chatgpt.com auth.openai.com"),
        ({}, [".gemini/oauth_creds.json"], "cloudcode-pa.googleapis.com oauth2.googleapis.com"),
        ({"CLAUDE_CODE_USE_BEDROCK": "0"}, [], ""),
        (
            {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"},
            [],
            "bedrock-runtime.eu-west-1.amazonaws.com bedrock.eu-west-1.amazonaws.com sts.eu-west-1.amazonaws.com",
        ),
        (
            {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global", "VERTEX_REGION_CLAUDE_4_5_HAIKU": "eu"},
            [],
            "aiplatform.googleapis.com aiplatform.eu.rep.googleapis.com oauth2.googleapis.com",
        ),
        (
            {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "acme", "ANTHROPIC_FOUNDRY_API_KEY": KEY},
            [],
            "acme.services.ai.azure.com",
        ),
        ({"AZURE_RESOURCE_NAME": "*"}, [], ""),
    ],
)
def test_a_login_opens_only_its_own_hosts(environment, home_paths, expected_hosts):
    hosts = list_login_hosts(environment, home_paths)
    assert [str(parse_host_pattern(host)) for host in hosts] == expected_hosts.split()


def test_opencodes_login_file_opens_the_vendors_that_have_no_route():
    hosts = list_login_hosts({"ANTHROPIC_API_KEY": KEY}, [".local/share/opencode"])
    assert {"*.githubcopilot.com", "chatgpt.com", "openrouter.ai"} <= set(hosts)
    assert "api.anthropic.com" not in hosts


@pytest.mark.parametrize(
    ("file", "text", "key_variable"),
    [
        (".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": PROXY}}), "ANTHROPIC_API_KEY"),
        (".gemini/.env", f'# A comment\nexport GOOGLE_GEMINI_BASE_URL="{PROXY}"\n', "GEMINI_API_KEY"),
        (".codex/config.toml", f'openai_base_url = "{PROXY}"', "OPENAI_API_KEY"),
        (".codex/config.toml", f'[model_providers.a]\nbase_url = "{PROXY}"\nenv_key = "XAI_API_KEY"', "XAI_API_KEY"),
        (".config/opencode/opencode.jsonc", configure_opencode("xai", baseURL=PROXY)[OPENCODE], "XAI_API_KEY"),
    ],
)
def test_a_base_url_in_the_agents_settings_file_is_honoured(tmp_path, file, text, key_variable):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    assert read_home_settings(tmp_path, [".gitconfig"]) == {}
    environment = {key_variable: KEY}
    environment |= import_home_settings(environment, read_home_settings(tmp_path, [file.split("/")[0]]))
    assert [(route.base_url, KEY in str(route.credentials)) for route in find_routes(environment)] == [(PROXY, True)]


def test_the_variable_overrides_opencodes_settings_file():
    texts = {".config/opencode/opencode.json": configure_opencode("a", baseURL="http://old", apiKey=KEY)[OPENCODE]}
    (route,) = find_routes(import_home_settings(configure_opencode("a", baseURL=PROXY), texts))
    assert (route.base_url, route.credentials) == (PROXY, BEARER)


@pytest.mark.parametrize("text", ["{", "[]", '{"env": 1}'])
def test_an_invalid_settings_file_is_named(text):
    with pytest.raises(SettingsError, match=r"~/\.claude/settings\.json is not a valid"):
        import_home_settings({}, {".claude/settings.json": text})


def test_only_the_started_agents_settings_files_apply():
    assert list_settings_files(detect_agents(["npx", "@agentclientprotocol/codex-acp"])) == [".codex/config.toml"]
    assert detect_agents(["/home/claude/bin/python", "agent.py"]) == set()


def test_the_operators_settings_take_precedence_over_the_offline_defaults():
    assert list(list_default_files({"codex"}, [".codex/auth.json"])) == [".codex/config.toml"]
    assert list_default_files({"codex", "opencode"}, [".codex", ".config/opencode/plugins"]) == {}
    assert list_default_files({"opencode"}, [".config/opencode/opencode.json"]) != {}
    allowed = [parse_host_pattern("*.opencode.ai")]
    assert list_default_variables({"opencode"}, {}, allowed, has_ripgrep=True) == {}
    variables = list_default_variables({"opencode"}, {OPENCODE: '{"tools": {"glob": true}}'}, [], has_ripgrep=False)
    assert json.loads(variables[OPENCODE]) == {"tools": {"grep": False, "glob": True}}


@pytest.mark.parametrize(("selection", "is_kept"), [({}, True), ({"CLAUDE_CODE_USE_BEDROCK": "1"}, False)])
def test_setup_keeps_cloud_credentials_that_no_model_uses(selection, is_kept):
    environment = {"AWS_SECRET_ACCESS_KEY": "dummy-0123456789", **selection}
    assert ("AWS_SECRET_ACCESS_KEY" in redirect_environment(environment, None)) is is_kept
