"""uv, Poetry, PDM, Pipenv and pip. Each installs into `.venv` in the project, which the fleet never commits."""

import re
import shlex
from collections.abc import Iterable

from runtime.cli.setup.toolchains.project import Project, Toolchain, get_table

_TEST_GROUPS = ("dev", "test", "tests", "testing")
_REQUIREMENTS_FILES = (
    *("requirements.txt", "requirements/base.txt"),
    *(
        pattern.format(group)
        for group in _TEST_GROUPS
        for pattern in ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
    ),
)
_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")
_PYTEST_REQUIREMENT = re.compile(r"""(^|["'])\s*pytest(?![\w.])""", re.MULTILINE | re.IGNORECASE)
"""Also matches a plugin, such as `pytest-cov`, which depends on pytest."""
_ACTIVATE = ". .venv/bin/activate"
_PIP_INSTALL = ".venv/bin/python -m pip install"


def detect_python(project: Project) -> Toolchain | None:
    pyproject = get_table(project.parse_file("pyproject.toml"))
    extras = _list_test_groups(get_table(pyproject, "project", "optional-dependencies"))
    groups = _list_test_groups(get_table(pyproject, "dependency-groups"))
    poetry = get_table(pyproject, "tool", "poetry")
    if project.find_file("uv.lock"):
        scope = ["--all-packages"] if get_table(pyproject, "tool", "uv", "workspace") else []
        options = [*scope, *_repeat_option("--extra", extras), *_repeat_option("--group", groups)]
        source, program, words = "uv.lock", "uv", ["uv sync --frozen", *options]
    elif project.find_file("poetry.lock") or (poetry and "project" not in pyproject):
        options = [
            *_repeat_option("--extras", extras or _list_test_groups(get_table(poetry, "extras"))),
            *_repeat_option("--with", _list_test_groups(get_table(poetry, "group"))),
            *([] if _has_root_package(project, pyproject) else ["--no-root"]),
        ]
        source, program = project.find_file("poetry.lock") or "pyproject.toml", "poetry"
        words = ["POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction", *options]
    elif project.find_file("pdm.lock"):
        source, program, words = "pdm.lock", "pdm", ["pdm sync", *_repeat_option("--group", extras)]
    elif pipfile := project.find_file("Pipfile.lock", "Pipfile"):
        verb = "install" if pipfile == "Pipfile" else "sync"
        source, program, words = pipfile, "pipenv", [f"PIPENV_VENV_IN_PROJECT=1 pipenv {verb} --dev"]
    else:
        return _detect_pip(project, extras, groups)
    has_pytest = _is_pytest_declared(project, ["Pipfile" if program == "pipenv" else "pyproject.toml"])
    return Toolchain(source, program, " ".join(words), _get_test_command(project, has_pytest=has_pytest))


def _detect_pip(project: Project, extras: list[str], groups: list[str]) -> Toolchain | None:
    pyproject = get_table(project.parse_file("pyproject.toml"))
    requirements = [name for name in _REQUIREMENTS_FILES if name in project.paths]
    # A pyproject.toml without `build-system` beside a requirements file describes an application, not a package.
    is_package = "build-system" in pyproject or ("project" in pyproject and "requirements.txt" not in requirements)
    manifest = "pyproject.toml" if is_package else project.find_file("setup.py")
    source = requirements[0] if requirements else manifest or ("pyproject.toml" if groups else None)
    if source is None:
        return None
    arguments = []  # of separate commands, since hashes in a requirements file would be required of everything else
    if requirements:
        arguments.append(" ".join(_repeat_option("-r", requirements)))
    if manifest:
        arguments.append(f"-e {shlex.quote(f'.[{",".join(extras)}]' if extras else '.')}")
    if groups:
        arguments += ["'pip>=25.1'", " ".join(_repeat_option("--group", groups))]
    installed = [get_table(pyproject, "project", "optional-dependencies")[name] for name in extras if manifest]
    installed += [get_table(pyproject, "dependency-groups")[name] for name in groups]
    has_pytest = _is_pytest_declared(project, requirements) or bool(_PYTEST_REQUIREMENT.search(str(installed)))
    if not has_pytest and _has_tests(project) and not project.find_file("manage.py"):  # it runs unittest's tests too
        arguments.append("pytest")
        has_pytest = True
    setup = " && ".join(["python3 -m venv .venv", *(f"{_PIP_INSTALL} {argument}" for argument in arguments)])
    return Toolchain(source, "python3", setup, _get_test_command(project, has_pytest=has_pytest))


def _has_root_package(project: Project, pyproject: object) -> bool:
    """Return True if Poetry finds the project's own code. Otherwise installing the project is an error."""
    poetry = get_table(pyproject, "tool", "poetry")
    name = re.sub(r"[-_.]+", "_", str(get_table(pyproject, "project").get("name") or poetry.get("name"))).lower()
    prefixes = (f"{name}/", f"{name}.py", f"src/{name}/", f"src/{name}.py")
    return "packages" in poetry or any(path.startswith(prefixes) for path in project.paths)


def _list_test_groups(table: Iterable[str]) -> list[str]:
    return [name for name in _TEST_GROUPS if name in table]


def _repeat_option(option: str, values: Iterable[str]) -> list[str]:
    return [f"{option} {value}" for value in values]


def _is_pytest_declared(project: Project, names: Iterable[str]) -> bool:
    return any(_PYTEST_REQUIREMENT.search(project.get_text(name)) for name in names)


def _has_tests(project: Project) -> bool:
    return any(map(_TEST_FILE.search, project.paths))


def _get_test_command(project: Project, *, has_pytest: bool) -> str | None:
    """Without a test, pytest fails, and so would every item."""
    if has_pytest and _has_tests(project):
        return f"{_ACTIVATE} && python -m pytest"
    if project.find_file("manage.py") and (_has_tests(project) or any(p.endswith("/tests.py") for p in project.paths)):
        return f"{_ACTIVATE} && python manage.py test"
    return None
