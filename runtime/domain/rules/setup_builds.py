"""Recognises a `setup` that builds or copies the repository's own sources, so that its result is for one commit only.

A false match costs a run of `setup` for each commit. A missed one gives a workspace stale code.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

_PREFIX = re.compile(
    r"(\w+=\S*|-\S*|\S*/(?=[^/\s])|\S*python[\d.]* -m|(ba|z|da)?sh(?= )|(uv|poetry|pdm|pipenv|pixi) run"
    r"|(bundle|npm|pnpm|yarn|mise) exec|(if|then|else|do|exec|env|time|sudo|npx|bunx|corepack|uvx)(?= )) ?"
)
"""What may precede a program's name."""
_BUILD = re.compile(
    r"(g?make|just|task|ninja|cmake|meson|bazel\w*|mvnw?|gradlew?|sbt|tsc|tsup|webpack|rollup|esbuild|turbo|nx|protoc"
    r"|gcc|g\+\+|cc|clang(\+\+)?|javac|rustc|maturin|build|rake)( |$)"
    r"|(npm|pnpm|yarn|bun)( \S+)* (run|run-script)( |$)"
    r"|(?!\S+ (pip|add|i|install|sync|tool) )[\w.-]+( \S+){0,2} (build|compile|generate|codegen)(:| |$)"
    r"|cargo install .*--path|go install( -\S+)* \.|python[\d.]* setup\.py (install|build|bdist)"
    r"|(uv|pdm) .*--no-editable"
)
_PLAIN_WORD = re.compile(r"[\w.:+-]+")
_FILE_COMMANDS = frozenset({"echo", "printf", "mkdir", "cd", "rm", "cp", "mv", "ln", "ls", "touch", "test", "chmod"})
"""Their arguments may be called `build`."""
_PIP_INSTALL = re.compile(r"(uv )?pip[\d.]* (\S+ )*?install ")
_PIP_PATH_OPTION = re.compile(
    r" (-[ercftp]|--(editable|requirement|constraint|find-links|target|python|prefix|cache-dir)) \S+"
)
_LOCAL_PROJECT = re.compile(r"(\.\.?|\$PWD)(/\S*)?(\[\S*\])?(?<!\.whl)")
_PYTHON_INSTALL = re.compile(r"\b(pip[\d.]*|uv|poetry|pdm|pipenv)\b")
_NODE_INSTALL = re.compile(r"\b(npm|pnpm|yarn|bun)\b")
_NATIVE_EXTENSION = re.compile(
    r"""ext[-_]modules|rust_extensions|build-backend *= *["'](maturin|scikit_build|mesonpy)"""
)
_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall", "prepare")
BUILD_MANIFESTS = ("package.json", "pyproject.toml", "setup.py")
"""Installing the dependencies of such a project may build it too."""


def find_build_step(setup: str, files: Mapping[str, str]) -> str | None:
    """Return a description of the first step of `setup` that reads the repository's sources, or None.

    `files` has the text of the `BUILD_MANIFESTS` and of the files that `setup` names, by path.
    """
    scripts = [setup, *(text for path, text in files.items() if path.endswith(".sh") or text.startswith("#!"))]
    script = "\n".join(scripts)
    if command := _find_build_command(script):
        return f"`{command}`"
    for path, text in files.items():
        if path.endswith("package.json"):
            if _NODE_INSTALL.search(script) and (command := _find_build_command(_read_install_scripts(text))):
                return f"`{command}` in {path}"
        elif path.endswith(BUILD_MANIFESTS):
            if _PYTHON_INSTALL.search(script) and _NATIVE_EXTENSION.search(text):
                return f"the extension module in {path}"
        elif path.endswith(".txt") and (line := next(filter(_LOCAL_PROJECT.fullmatch, text.splitlines()), None)):
            return f"`{line}` in {path}"
    return None


def _find_build_command(script: str) -> str | None:
    """Return the start of the command only, since its arguments may hold a credential."""
    for command in _split_commands(script):
        if install := _PIP_INSTALL.match(command):
            arguments = _PIP_PATH_OPTION.sub("", command[install.end() - 1 :]).split()
            if project := next(filter(_LOCAL_PROJECT.fullmatch, arguments), None):
                return f"pip install {project}"
        elif _BUILD.match(command):
            return " ".join(filter(_PLAIN_WORD.fullmatch, command.split()[:3]))
    return None


def _split_commands(script: str) -> Iterator[str]:
    """Yield each simple command of the shell `script` from its program's name on, without quotes or redirections."""
    for text in re.split(r"[;&|()`\n]", re.sub(r"(?m)(^|[ \t])#.*|\\\n|[\"']", " ", script)):
        command = " ".join(re.split(r"[<>]", text[:500])[0].split())
        while prefix := _PREFIX.match(command):
            command = command[prefix.end() :]
        if command.partition(" ")[0] not in _FILE_COMMANDS:
            yield command


def _read_install_scripts(manifest: str) -> str:
    with suppress(ValueError, AttributeError, RecursionError):
        scripts = json.loads(manifest).get("scripts", {})
        return "\n".join(str(scripts.get(name, "")) for name in _INSTALL_SCRIPTS)
    return ""
