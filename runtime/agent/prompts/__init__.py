"""Renders the built-in prompt templates and each agent's prompt file. It may import only `runtime.domain`."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import structlog
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from runtime.agent.prompts.checks import find_unknown_names
from runtime.agent.prompts.lexing import PromptLexing
from runtime.domain.errors import SettingsError
from runtime.domain.model.settings import AgentSettings
from runtime.domain.text.formatting import UnreadableText, decode_text, format_code_block

MAX_BYTES = 2**20
_LITERAL_HINT = "Put literal braces between {% raw %} and {% endraw %}."
log = structlog.get_logger()


class ItemText(Struct, frozen=True, kw_only=True):
    identifier: str
    title: str
    body: str = ""
    url: str = ""
    state: str = ""
    labels: Sequence[str] = ()
    author: str = ""
    outsider: bool = False


class AgentText(Struct, frozen=True):
    prefix: str
    handle: str
    role: str


@cache
def _get_environment(environment_class: type[Environment]) -> Environment:
    """It caches the compiled built-in templates, so a process compiles them once."""
    environment = environment_class(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["fenced"] = format_code_block
    return environment


class Prompts:
    def __init__(self) -> None:
        self._jinja = _get_environment(Environment)
        self._jinja_for_files = _get_environment(ImmutableSandboxedEnvironment).overlay(extensions=[PromptLexing])
        self._templates: dict[tuple[Path, bool], tuple[str, Template]] = {}
        """The last valid text and template, by path and by whether the agent is scheduled (and has no item)."""
        self.problems: dict[str, str] = {}
        """The error of each prompt file whose last edit is not in use, by path."""

    def check(self, agent: AgentSettings) -> None:
        """Raise `SettingsError` if the prompt file of `agent` is invalid."""
        if agent.prompt:
            self._load_file(agent, agent.prompt)

    def render_template(self, name: str, **values: Any) -> str:
        return self._jinja.get_template(f"{name}.md").render(values).strip() + "\n"

    def render_instructions(self, agent: AgentSettings, item: ItemText | None, attempt: int, branch: str) -> str:
        """Render the prompt file of `agent`, or its last valid text if the current one is invalid."""
        if agent.prompt is None:
            return ""
        try:
            self._load_file(agent, agent.prompt)
            self.problems.pop(str(agent.prompt), None)
        except SettingsError as error:
            if self.problems.get(str(agent.prompt)) != str(error):
                log.warning(f"{error} The last valid text is used.")
            self.problems[str(agent.prompt)] = str(error)
        return _render_file(self._templates[agent.prompt, bool(agent.schedule)][1], agent, item, attempt, branch)

    def _load_file(self, agent: AgentSettings, path: Path) -> None:
        subject, key = _describe_file(agent), (path, bool(agent.schedule))
        try:
            if path.stat().st_size > MAX_BYTES:
                raise SettingsError(f"{subject} is larger than 1 MB.")
            text = decode_text(path.read_bytes())
            if key not in self._templates or self._templates[key][0] != text:
                self._templates[key] = (text, self._compile_template(agent, text))
        except TemplateSyntaxError as error:
            message = str(error.message).rstrip(".")
            hint = "Use straight quotes inside a tag." if set(message) & set("“”„‘’") else _LITERAL_HINT
            raise SettingsError(f"{subject}, line {error.lineno}: {message}. {hint}") from None
        except UnreadableText as error:
            raise SettingsError(f"{subject}: {error}.") from None
        except OSError as error:
            raise SettingsError(f"{subject} cannot be read ({error.strerror}).") from None

    def _compile_template(self, agent: AgentSettings, text: str) -> Template:
        """Check every name in `text`, and render it for each kind of run that `agent` has."""
        jinja, item = self._jinja_for_files, ItemText(identifier="1", title="Sample", labels=("sample",))
        samples = _build_variables(agent, item, 1, "sample")
        for line, message in find_unknown_names(jinja, jinja.parse(text), samples):
            raise SettingsError(f"{_describe_file(agent)}, line {line}: {message}. {_LITERAL_HINT}")
        template = jinja.from_string(text)
        if agent.schedule:
            _render_file(template, agent, None, 1, "")
        else:
            unlabelled = ItemText(identifier="1", title="Sample")
            for attempt, branch in ((1, "sample"), (2, "sample"), (1, "")):
                _render_file(template, agent, unlabelled, attempt, branch)
        return template


def _describe_file(agent: AgentSettings) -> str:
    return f"agents.{agent.prefix}.prompt: {agent.prompt}"


def _build_variables(agent: AgentSettings, item: ItemText | None, attempt: int, branch: str) -> dict[str, object]:
    agent_text = AgentText(agent.prefix, agent.handle, agent.role)
    return {"item": item, "agent": agent_text, "attempt": attempt, "branch": branch}


def _render_file(template: Template, agent: AgentSettings, item: ItemText | None, attempt: int, branch: str) -> str:
    try:
        return template.render(_build_variables(agent, item, attempt, branch)).strip()
    except Exception as error:  # an expression can raise any error, such as the TypeError of `attempt + "1"`
        run = f"attempt is {attempt} and branch is {branch!r}" if item else "a scheduled run has no item"
        raise SettingsError(f"{_describe_file(agent)} cannot be rendered when {run}: {error}.") from None
