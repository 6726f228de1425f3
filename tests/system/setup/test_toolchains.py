"""`setup` and `verify`, as `init` derives them from a repository's files."""

import json
import tomllib

import pytest

from runtime.cli.setup.toolchains import derive_commands, is_parsed

PACKAGE = {"package.json": '{"scripts": {"test": "node --test"}}'}
TESTS = {"tests/test_app.py": ""}
PYPROJECT = {
    "pyproject.toml": """
        [project]
        name = "My-App"
        optional-dependencies = { test = ["pytest>=9"], gpu = ["torch"] }
    """
}
PYTEST = ". .venv/bin/activate && python -m pytest"
PIP = ".venv/bin/python -m pip install"
VENV = f"python3 -m venv .venv && {PIP}"
POETRY = "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction"


def derive_from_files(files):
    commands = derive_commands(files, {path: text for path, text in files.items() if is_parsed(path)})
    return commands.setup, commands.verify


@pytest.mark.parametrize(
    ("files", "setup", "verify"),
    [
        ({"README.md": "", "package-lock.json": ""}, None, None),
        (PACKAGE | {"package-lock.json": ""}, "npm ci", "npm test"),
        (PACKAGE, "npm install --no-package-lock", "npm test"),
        (PACKAGE | {"package-lock.json": "", "pnpm-lock.yaml": ""}, "pnpm install --frozen-lockfile", "pnpm test"),
        (PACKAGE | {"yarn.lock": "# yarn lockfile v1\n"}, "yarn install --frozen-lockfile", "yarn test"),
        (PACKAGE | {"yarn.lock": "#\n\n__metadata:\n  version: 8\n"}, "yarn install --immutable", "yarn test"),
        (PACKAGE | {"bun.lock": ""}, "bun install --frozen-lockfile", "bun run test"),
        ({"package.json": '{"packageManager": "npm@11"}', "yarn.lock": "", "package-lock.json": ""}, "npm ci", None),
        ({"package.json": '{"packageManager": "pnpm@10.1.0"}'}, "pnpm install", None),
        ({"package.json": '{"packageManager": "rm -rf .@1"}', "package-lock.json": ""}, "npm ci", None),
        (PYPROJECT | TESTS | {"uv.lock": "", "requirements.txt": ""}, "uv sync --frozen --extra test", PYTEST),
        (TESTS | {"uv.lock": "", "pyproject.toml": "[tool.pytest.ini_options]"}, "uv sync --frozen", None),
        (
            TESTS | {"pyproject.toml": '[tool.poetry.group.test.dependencies]\npytest = "^9"'},
            f"{POETRY} --with test --no-root",
            PYTEST,
        ),
        (PYPROJECT | TESTS | {"poetry.lock": "", "src/my_app/__init__.py": ""}, f"{POETRY} --extras test", PYTEST),
        (PYPROJECT | TESTS | {"pdm.lock": ""}, "pdm sync --group test", PYTEST),
        (
            TESTS | {"Pipfile": '[dev-packages]\npytest = "*"', "Pipfile.lock": ""},
            "PIPENV_VENV_IN_PROJECT=1 pipenv sync --dev",
            PYTEST,
        ),
        (PYPROJECT | TESTS, f"{VENV} -e '.[test]'", PYTEST),
        (PYPROJECT, f"{VENV} -e '.[test]'", None),
        (TESTS | {"setup.py": ""}, f"{VENV} -e . && {PIP} pytest", PYTEST),
        (
            TESTS | {"pyproject.toml": '[build-system]\n[dependency-groups]\ndev = ["pytest-cov"]'},
            f"{VENV} -e . && {PIP} 'pip>=25.1' && {PIP} --group dev",
            PYTEST,
        ),
        (
            TESTS
            | {"requirements.txt": "flask", "requirements/dev.txt": "ruff\npytest==9", "pyproject.toml": "[project]"},
            f"{VENV} -r requirements.txt -r requirements/dev.txt",
            PYTEST,
        ),
        (
            {"requirements.txt": "django", "manage.py": "", "shop/tests.py": ""},
            f"{VENV} -r requirements.txt",
            ". .venv/bin/activate && python manage.py test",
        ),
        ({"requirements.txt": "flask", "app/tests.py": ""}, f"{VENV} -r requirements.txt", None),
        ({"pyproject.toml": "[tool.ruff]", "docs/requirements.txt": "sphinx"}, None, None),
        ({"Cargo.toml": "", "Cargo.lock": "", "core/Cargo.toml": ""}, "cargo fetch --locked", "cargo test"),
        (
            {"Gemfile": "", "spec/app_spec.rb": ""},
            'bundle config set --local path "$HOME/.cache/bundle" && bundle install',
            "bundle exec rspec",
        ),
        ({"composer.json": "{}", "phpunit.xml": ""}, "composer install --no-interaction", "vendor/bin/phpunit"),
        (
            {"go.mod": "", "web ui/package.json": PACKAGE["package.json"], "web ui/package-lock.json": ""},
            "(cd 'web ui' && npm ci) && go mod download",
            "(cd 'web ui' && npm test) && go test ./...",
        ),
        ({f"lesson{index}/go.mod": "" for index in range(9)}, None, None),
    ],
)
def test_commands_follow_the_files(files, setup, verify):
    assert derive_from_files(files) == (setup, verify)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('echo "Error: no test specified" && exit 1', None),
        ("jest --watchAll", None),
        ("jest --watchAll=false", "npm test"),
        ("react-scripts test", "CI=true npm test"),
        (["jest"], None),
    ],
)
def test_only_a_script_that_ends_becomes_verify(script, expected):
    assert derive_from_files({"package.json": json.dumps({"scripts": {"test": script}})})[1] == expected


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "null", pytest.param("[" * 100_000, id="deep"), "project = 1\ntool = 2\ndependency-groups = 3"],
)
def test_malformed_manifest_leaves_the_lock_file_to_decide(text):
    files = {"package.json": text, "package-lock.json": "", "pyproject.toml": text, "uv.lock": ""}
    assert derive_from_files(files) == ("npm ci && uv sync --frozen", None)


def commit_files(machine, files):
    machine.run_git("init")
    for name, text in files.items():
        (machine.directory / name).write_text(text)
    machine.run_git("add", ".")
    machine.run_git("-c", "user.name=T", "-c", "user.email=t@example.org", "commit", "-m", "Start")


def run_init(machine, *arguments):
    """Return the output, and the tables of the fleet file."""
    path = machine.directory / "fleet.toml"
    path.unlink(missing_ok=True)
    output = machine.invoke_cli("init", "--agent", "codex", *arguments).output
    return output, tomllib.loads(path.read_text())


def test_init_reads_committed_files_and_flags_override_them(machine):
    commit_files(machine, PACKAGE | {"package-lock.json": "{}"})
    (machine.directory / "pnpm-lock.yaml").touch()
    output, tables = run_init(machine)
    assert tables["repos"]["app"] == {"url": ".", "setup": "npm ci", "verify": "npm test"}
    assert "Setup, from package-lock.json: npm ci" in output and "Install npm" in output
    assert run_init(machine, "--verify", "make")[1]["repos"]["app"] == {"url": ".", "setup": "npm ci", "verify": "make"}
    assert run_init(machine, "--setup", "make")[1]["repos"]["app"] == {"url": ".", "setup": "make"}


def test_init_reads_the_current_clone_only_for_its_own_remote(machine):
    commit_files(machine, {"go.mod": ""})
    machine.run_git("remote", "add", "origin", "git@github.com:acme/app.git")
    assert run_init(machine)[1]["repos"]["app"]["setup"] == "go mod download"
    assert run_init(machine, "https://github.com/acme/app")[1]["repos"]["app"]["setup"] == "go mod download"
    output, tables = run_init(machine, "https://github.com/acme/other")
    assert "setup" not in tables["repos"]["app"] and "not cloned here" in output


def test_init_shows_rustup_toolchains_to_the_sandbox(machine):
    commit_files(machine, {"Cargo.toml": ""})
    (rustup_home := machine.home / ".rustup").mkdir()
    executor = run_init(machine)[1]["executors"]["codex"]
    assert (executor["readable"], executor["set_env"]["RUSTUP_HOME"]) == ([str(rustup_home)], str(rustup_home))
