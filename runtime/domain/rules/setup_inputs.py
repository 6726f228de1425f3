"""Which files of a repository decide whether its `setup` must run again."""

import posixpath
import re
from collections.abc import Sequence

lazy from pathspec import GitIgnoreSpec

_NAMES_BY_TOOLCHAIN = {
    "node": "package.json package-lock.json npm-shrinkwrap.json pnpm-workspace.yaml pnpm-lock.yaml bun.lockb "
    "deno.json deno.jsonc bunfig.toml .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs .nvmrc .node-version",
    "python": "pyproject.toml setup.py setup.cfg Pipfile uv.toml poetry.toml pdm.toml pixi.toml tox.ini noxfile.py "
    "environment.yml environment.yaml conda-lock.yml .python-version",
    "rust": "Cargo.toml rust-toolchain rust-toolchain.toml",
    "go": "go.mod go.sum go.work go.work.sum",
    "ruby": "Gemfile gems.rb gems.locked .ruby-version",
    "php": "composer.json",
    "jvm": "pom.xml maven-wrapper.properties gradle.properties gradle-wrapper.properties deps.edn project.clj",
    "dotnet": "global.json packages.config packages.lock.json nuget.config NuGet.config NuGet.Config "
    "Directory.Packages.props Directory.Build.props dotnet-tools.json paket.dependencies",
    "apple": "Package.swift Package.resolved Podfile Cartfile Cartfile.resolved",
    "native": "CMakeLists.txt conanfile.txt conanfile.py vcpkg.json meson.build MODULE.bazel WORKSPACE "
    "WORKSPACE.bazel .bazelversion build.zig.zon",
    "other": "mix.exs rebar.config pubspec.yaml stack.yaml package.yaml cabal.project cabal.project.freeze "
    "Project.toml Manifest.toml cpanfile flake.nix shell.nix .terraform.lock.hcl",
    "tools": "Makefile makefile GNUmakefile justfile Justfile .justfile Taskfile.yml Taskfile.yaml Rakefile "
    ".tool-versions mise.toml .mise.toml .pre-commit-config.yaml lefthook.yml .gitmodules .gitattributes",
}
_NAMES = frozenset(name for names in _NAMES_BY_TOOLCHAIN.values() for name in names.split())
_SUFFIXES = (
    *(".lock", ".lockfile", ".gemspec", ".gradle", ".gradle.kts", ".versions.toml", ".sbt"),
    *(".csproj", ".fsproj", ".vbproj", ".cabal", ".opam"),
)
_OTHER_MANIFESTS = re.compile(
    r"(requirements|constraints)([^/]*|/[^/]+)\.(txt|in)$|(^|/)(pylock\.([^/]+\.)?toml|patches/[^/]+\.patch)$"
)
_SHELL_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'";&|()<>=`]+)""")


class SetupInputs:
    """The `patterns` of `setup_inputs`, or else the manifests and lock files.

    Submodules and the files that `setup` names count in both cases, unless a pattern with `!` excludes them.
    """

    def __init__(self, setup: str, patterns: Sequence[str] | None) -> None:
        self._spec = None if patterns is None else GitIgnoreSpec.from_lines(patterns)
        self._named_suffixes = tuple(f"/{path}" for path in _list_named_paths(setup))

    def includes(self, path: str, *, is_submodule: bool = False) -> bool:
        if self._spec is None and _is_manifest(path):
            return True
        if self._spec is not None and (is_included := self._spec.check_file(path).include) is not None:
            return is_included
        return is_submodule or self.is_named(path)

    def is_named(self, path: str) -> bool:
        # A suffix, since the command may change to another directory first.
        return f"/{path}".endswith(self._named_suffixes)


def _is_manifest(path: str) -> bool:
    return path.rpartition("/")[2] in _NAMES or path.endswith(_SUFFIXES) or bool(_OTHER_MANIFESTS.search(path))


def _list_named_paths(command: str) -> set[str]:
    """Return each word of the shell `command` as a relative path. A quoted text may be one path, or a command."""
    paths = set()
    for single_quoted, double_quoted, word in _SHELL_WORD.findall(command):
        quoted = single_quoted or double_quoted
        paths |= _list_named_paths(quoted) if quoted else set()
        # What follows `$PWD/` or `../` is relative to a directory that is not known here.
        paths.add(re.sub(r"^(.*[$][^/]*/|(\.\./)+|/)", "", posixpath.normpath(quoted or word)))
    return paths - {"", "."}


def list_unmatched_patterns(patterns: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Return those of `patterns`, other than exclusions, that match none of `paths`."""
    specs = {pattern: GitIgnoreSpec.from_lines([pattern]) for pattern in patterns if not pattern.startswith("!")}
    return [pattern for pattern, spec in specs.items() if not any(map(spec.match_file, paths))]


def find_pattern_error(pattern: str) -> str | None:
    """Return why `pattern` can match no file of a repository, or None if it is valid."""
    if not pattern.removeprefix("!").strip():
        return "is empty"
    if pattern != pattern.strip() or "\n" in pattern:
        return "has white space at one end, or a line break"
    if pattern.startswith("#"):
        return 'is a comment; write "\\\\#" for a name that starts with #'
    if {".", ".."} & set(pattern.removeprefix("!").split("/")):
        return 'has "." or ".." as a directory; write "/name" for a file at the top of the repository'
    try:
        compiled = GitIgnoreSpec.from_lines([pattern]).patterns
    except ValueError, re.error:
        compiled = ()
    return None if any(entry.include is not None for entry in compiled) else "is not a pattern as in .gitignore"
