"""`boardmate init`: a first fleet file, from the git remote and the agents that are installed."""

import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runtime import plugins
from runtime.cli.setup import executor_presets, organisation_template, repository
from runtime.cli.setup.toolchains import Commands
from runtime.domain.errors import SettingsError
from runtime.domain.ports.tracker import Hosted, Provider
from runtime.domain.text.hints import join_key
from runtime.settings.checks import NAME_PATTERN
from runtime.settings.load import parse_settings
from runtime.settings.references import VARIABLE_NAME, is_credential_name, is_reference
from runtime.settings.repos import is_remote

DEFAULT_TRACKER = "local"
"""The tracker kind that needs no service."""
Table = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """The parameters of the `init` command. An empty value is detected from the repository and the machine."""

    fleet: Path
    url: str
    remote: str
    org: bool
    coordination_repo: str
    forge: str
    tracker: str
    endpoint: str
    keys: Sequence[str] | None
    token_env: str
    reviewer: str
    agent: str
    command: str
    sandbox: bool
    setup: str
    verify: str
    prefix: str


@dataclass
class FleetTemplate:
    tables: dict[str, Table] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        blocks = (
            [f"[{name}]", *(f"{join_key('', key)} = {_format_value(value)}" for key, value in table.items())]
            for name, table in self.tables.items()
        )
        return "\n\n".join("\n".join(lines) for lines in blocks).replace("\x7f", "\\u007f") + "\n"


def write_fleet_file(options: InitOptions) -> FleetTemplate:
    """Create the file `options.fleet`. If `SettingsError` is raised, nothing was written."""
    path = options.fleet
    exists_error = SettingsError(f"{path} exists already. Edit it, or name another file with --fleet.")
    if os.path.lexists(path):
        raise exists_error
    template = FleetTemplate()
    if options.org:
        commands = _add_organisation(template, options)
    elif options.coordination_repo or options.forge:
        raise SettingsError(f"{'--forge' if options.forge else '--coordination-repo'} needs --org.")
    else:
        _add_tracker_and_repo(template, options)
        repo = template.tables.get("repos.app")
        commands = Commands() if repo is None else _add_commands(template, options, repo, options.url.strip())
    _add_executor(template, options, [toolchain.program for toolchain in commands.toolchains])
    template.tables[join_key("agents", options.prefix)] = (
        {"tracker": "main"} if "trackers.code" in template.tables else {}
    )
    try:
        data = template.text.encode()
        settings = parse_settings(template.text, path, secrets=False)
    except UnicodeEncodeError:
        raise SettingsError("A flag's value is not valid UTF-8.") from None
    except SettingsError as error:
        hint = " Give a tracker's keys with --set KEY=VALUE." if "trackers.main" in str(error) else ""
        raise SettingsError(f"{str(error).removeprefix(f'{path}: ').rstrip('.')}.{hint} Nothing was written.") from None
    try:
        with open(path, "xb") as file:
            file.write(data)
    except FileExistsError:
        raise exists_error from None
    except OSError as error:
        raise SettingsError(f"{path} cannot be written ({error.strerror}).") from None
    command = "boardmate" if path == Path("fleet.toml") else f"boardmate --fleet {shlex.quote(str(path))}"
    template.next_steps.append(f"Check it all: {command} doctor")
    template.next_steps.append(
        f"Label an item {settings.trackers['main'].labels.ready}, and start the fleet: {command} run"
    )
    return template


def _add_tracker_and_repo(template: FleetTemplate, options: InitOptions) -> None:
    url = options.url.strip() or repository.find_repository_url(Path.cwd(), options.remote)
    if url and not is_remote(url):
        if not os.path.isdir(url):
            raise SettingsError(
                f"{url} is neither a directory nor an address such as https://git.example.org/acme/app."
            )
        url = os.path.relpath(url, options.fleet.absolute().parent)
    hosted = repository.parse_hosted_url(url) if url and is_remote(url) else None
    guesses = repository.recognise_trackers(hosted, options.endpoint) if hosted else {}
    best = next((kind for kind, guess in guesses.items() if guess.fit != "possible"), None)
    if url and (board := _find_board_in_repository(options)):
        forge = {"kind": best, **guesses[best].keys} if best else None
        return _add_board_in_repository(template, options, board, url, guesses[best].hosted if best else None, forge)
    kind = options.tracker.strip().lower() or best or DEFAULT_TRACKER
    table: Table = {"kind": kind}
    if kind in guesses:
        table |= guesses[kind].keys
        hosted = guesses[kind].hosted
    elif options.endpoint:
        table["endpoint"] = repository.strip_credentials(options.endpoint)
    _add_main_tracker(template, options, table)

    caveat = ""
    if not options.tracker and hosted and not (best and guesses[best].fit == "sure"):
        caveat = _format_caveat(hosted.host)
    location = f", at {hosted.site}/{hosted.repo}" if hosted and kind in guesses else ""
    template.notes.append(f"Tracker: {kind}{location}.{caveat}")

    if hosted and kind in guesses:  # over HTTPS, so that the same token pushes
        template.tables["repos.app"] = {"url": f"{hosted.site}/{hosted.repo}.git", "forge": "main"}
    elif url:
        template.tables["repos.app"] = {"url": repository.strip_credentials(url)}
        template.notes.append("Repository: work is pushed to a branch for each item, with no pull request.")
    elif options.verify or options.setup:
        flag = "--verify" if options.verify else "--setup"
        raise SettingsError(f"{flag} needs a repository; run this inside one, or give its address.")
    else:
        template.notes.append("Repository: none, so each item gets an empty directory. To name one: boardmate init URL")


def _find_board_in_repository(options: InitOptions) -> Table | None:
    """Return the table for a board in the repository's local copy, unless `--tracker` names another kind."""
    clone = _find_clone(options, options.url.strip())
    boards = repository.recognise_boards(clone[0], options.fleet.absolute().parent) if clone else {}
    kind = options.tracker.strip().lower() or next(iter(boards), "")
    return {"kind": kind, **boards[kind]} if kind in boards else None


def _add_board_in_repository(
    template: FleetTemplate, options: InitOptions, board: Table, url: str, hosted: Hosted | None, forge: Table | None
) -> None:
    """Add `board` as the tracker that has the items, and `forge`, if there is one, for the pull requests of `url`."""
    _add_main_tracker(template, replace(options, token_env="", reviewer="") if forge else options, board)
    template.notes.append(f"Tracker: {board['kind']}, for the tasks in this repository. For another, see --tracker.")
    if forge and hosted:
        _add_token(template, forge, options.token_env, "forge")
        template.tables["trackers.code"] = forge | ({"reviewer": options.reviewer} if options.reviewer else {})
        template.tables["repos.app"] = {"url": f"{hosted.site}/{hosted.repo}.git", "forge": "code"}
        template.notes.append(f"Forge: {forge['kind']}, at {hosted.site}/{hosted.repo}.")
    else:
        template.tables["repos.app"] = {"url": repository.strip_credentials(url)}
        template.notes.append("Repository: work is pushed to a branch for each item, with no pull request.")


def _format_caveat(host: str) -> str:
    return f" The address does not say what runs at {host}; if this is wrong, edit `kind`."


def _add_main_tracker(template: FleetTemplate, options: InitOptions, table: Table) -> None:
    """Add `table`, with the token and the keys that `options` give, as the tracker that has the items."""
    provider: Provider = plugins.load_kind("trackers", table["kind"])
    _add_token(template, table, options.token_env, "tracker")
    table |= {"reviewer": options.reviewer} if options.reviewer else {}
    template.tables["trackers.main"] = table | dict(
        _parse_assignment(assignment, provider) for assignment in options.keys or ()
    )


def _add_token(template: FleetTemplate, table: Table, token_env: str, role: str) -> None:
    provider: Provider = plugins.load_kind("trackers", table["kind"])
    if variable := token_env or provider.env.get("api_key", ""):
        if not VARIABLE_NAME.fullmatch(variable) or (token_env and not variable.isupper()):
            raise SettingsError("--token-env takes the name of a variable, such as TRACKER_TOKEN, and not the token.")
        table["api_key"] = f"${variable}"
        if not os.environ.get(variable):
            template.next_steps.append(f"Give it the {role}'s token: export {variable}=...")


def _add_organisation(template: FleetTemplate, options: InitOptions) -> Commands:
    """Add the trackers, and the table for every repository of one owner. Return what the clone's files suggest."""
    kind, forge_kind = options.tracker.strip().lower(), options.forge.strip().lower()
    is_separate = bool(kind) and (kind != forge_kind if forge_kind else not organisation_template.is_forge_kind(kind))
    site = "" if is_separate else options.endpoint
    organisation = organisation_template.find_organisation(
        options.url, options.remote, site, options.coordination_repo, forge_kind if is_separate else forge_kind or kind
    )
    table = organisation.forge_table
    hosted, forge = organisation.hosted, "code" if is_separate else "main"
    location = f"{table['kind']}, for every repository of {hosted.site}/{organisation.owner}."
    location += "" if organisation.is_kind_certain else _format_caveat(hosted.host)
    if is_separate:
        endpoint = {"endpoint": repository.strip_credentials(options.endpoint)} if options.endpoint else {}
        _add_main_tracker(template, options, {"kind": kind} | endpoint)
        _add_token(template, table, "", "forge")
        template.tables["trackers.code"] = table
        template.notes.append(f"Tracker: {kind}. A label such as repo:NAME chooses an item's repository.")
        template.notes.append(f"Forge: {location} If its token is a bot's, set trackers.code.reviewer to your account.")
    else:
        _add_main_tracker(template, options, table)
        template.notes.append(f"Tracker: {location}")
        template.notes.append(f"Status issues and announcements: in {organisation.coordination_repo}.")
    general = template.tables["repos.all"] = {"forge": forge}
    general |= {key: value for key, value in (("setup", options.setup), ("verify", options.verify)) if value}
    if options.setup:
        return Commands()
    # What one clone's files suggest may not suit the other repositories.
    name, own = hosted.repo.rpartition("/")[2], {"url": f"{hosted.site}/{hosted.repo}.git", "forge": forge}
    commands = _add_commands(template, options, own, hosted.repo)
    if own.keys() - general.keys() - {"url"}:
        is_usable = NAME_PATTERN.fullmatch(name) and name.casefold() != "all"
        template.tables[f"repos.{name if is_usable else 'cloned'}"] = own
        template.notes.append(f"That is for {hosted.repo} alone. Give others a table like its own, or edit repos.all.")
    return commands


def _add_commands(template: FleetTemplate, options: InitOptions, repo: Table, address: str) -> Commands:
    """Add `setup` and `verify` to `repo`, the table of the repository `address`. Return what its files suggest."""
    clone = _find_clone(options, address)
    commands = repository.read_commands(*clone) if clone else Commands()
    # The derived `verify` may need what the derived `setup` creates.
    values = {"setup": options.setup or commands.setup, "verify": options.verify or None}
    if not (options.setup or options.verify):
        values["verify"] = commands.verify
    repo |= {key: value for key, value in values.items() if value}
    if commands.setup and not options.setup:
        sources = ", ".join(toolchain.source for toolchain in commands.toolchains)
        template.notes.append(f"Setup, from {sources}: {commands.setup}")
        for program in dict.fromkeys(toolchain.program for toolchain in commands.toolchains):
            if not shutil.which(program):
                template.next_steps.append(f"Install {program}, which `setup` runs.")
    elif not options.setup:
        cause = "no known lock file or manifest is committed" if clone else "the repository is not cloned here"
        advice = "Agents can reach only the package hosts that `setup` uses." if clone else "`doctor` suggests one."
        template.notes.append(f"Setup: none, as {cause}. {advice}")
    if values["verify"] and not options.verify:
        template.notes.append(f"Verify: {values['verify']}")
    return commands


def _find_clone(options: InitOptions, address: str) -> tuple[Path, *tuple[str, ...]] | None:
    """Return a local copy of a repository, followed by the revisions that may be its base branch.

    `address` is its URL or path, "" for the current clone, or with `--org` its full name.
    """
    own_url = repository.find_repository_url(Path.cwd(), options.remote) if shutil.which("git") else None
    own_clone = Path.cwd(), f"refs/remotes/{options.remote or 'origin'}/HEAD", "HEAD"
    if options.org:
        cloned = repository.parse_hosted_url(own_url) if own_url and is_remote(own_url) else None
        is_cloned = cloned and f"{cloned.site}/{cloned.repo}".casefold().endswith(f"/{address.casefold()}")
        return own_clone if is_cloned else None
    url = address or own_url
    if url and not is_remote(url):
        return Path(url), "HEAD"
    if not (url and own_url and is_remote(own_url)):
        return None
    if (repository.parse_hosted_url(own_url) or own_url) != (repository.parse_hosted_url(url) or url):
        return None
    return own_clone


def _add_executor(template: FleetTemplate, options: InitOptions, programs: Sequence[str]) -> None:
    """`programs` are those that the repository's toolchains need."""
    if options.command and options.agent:
        raise SettingsError("Give --agent or --command, not both.")
    if options.command:
        try:
            preset = executor_presets.Preset("agent", {"kind": "acp", "command": shlex.split(options.command)}, "")
        except ValueError as error:
            raise SettingsError(f"--command cannot be split into words ({error}).") from None
        template.next_steps.append(
            "List the variables that the agent needs, such as its key, as `env` in its executor."
        )
    else:
        preset, others = executor_presets.select_preset(options.agent)
        alternatives = f" Also installed: {', '.join(others)}; see --agent." if others else ""
        template.notes.append(f"Agent: {preset.name}.{alternatives}")
        if not preset.is_installed:
            template.next_steps.append(f"Install {preset.install_hint}")
        template.next_steps += [f"Give the agent its key: export {name}=..." for name in preset.unset_variables]
    template.tables[f"executors.{preset.name}"] = preset.table | ({} if options.sandbox else {"sandbox": "none"})
    rustup_home = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup").absolute()
    if options.sandbox and "cargo" in programs and rustup_home.is_dir():  # the sandbox hides it, and changes HOME
        table = template.tables[f"executors.{preset.name}"]
        table["readable"] = [*table.get("readable", ()), str(rustup_home)]
        table["set_env"] = table.get("set_env", {}) | {"RUSTUP_HOME": str(rustup_home)}
    if options.sandbox and not shutil.which("bwrap"):
        template.next_steps.append(
            "Install the sandbox: `apt install bubblewrap` or `dnf install bubblewrap`. It needs Linux. "
            'Elsewhere, give the executor a wrapper as its `sandbox`, or sandbox = "none".'
        )


def _parse_assignment(assignment: str, provider: Provider) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise SettingsError("--set takes KEY=VALUE, such as team=ENG.")
    key = provider.aliases.get(key, key)
    if is_credential_name(key) and not is_reference(value):
        raise SettingsError(f"A credential does not belong in the file; name a variable: --set '{key}=$NAME'")
    if value.startswith("[") and value.endswith("]"):
        return key, [word.strip(" \"'") for word in value[1:-1].split(",") if word.strip()]
    return key, {"true": True, "false": False}.get(value, value)


def _format_value(value: object) -> str:
    """Return `value` as TOML. Apart from tables and the DEL character, JSON is valid TOML."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{join_key('', key)} = {_format_value(inner)}" for key, inner in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
