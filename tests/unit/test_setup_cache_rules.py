import pytest

from runtime.domain.model.setup_cache import CacheEntry
from runtime.domain.rules.setup_builds import find_build_step
from runtime.domain.rules.setup_cache import SetupFailures, compute_setup_key, is_current, select_evictions
from runtime.domain.rules.setup_inputs import SetupInputs, find_pattern_error, list_unmatched_patterns


@pytest.mark.parametrize(
    ("setup", "patterns", "included", "excluded"),
    [
        (
            "npm ci",
            None,
            "package.json web/app/pnpm-lock.yaml uv.lock a/Cargo.lock requirements-dev.txt requirements/base.in "
            "dev-requirements.txt app/build.gradle.kts App.csproj Makefile .tool-versions patches/left-pad.patch",
            "README.md src/package.json.md notes.txt docs/requirements.md src/lock.py",
        ),
        ("./scripts/install.sh&&cd web;sh ../tools/gen", None, "scripts/install.sh tools/gen", "install.sh xtools/gen"),
        ('bash -c "$PWD/bin/setup --from=pins.txt"', None, "bin/setup pins.txt", "bin/other"),
        ("pip install -e .", None, "setup.py", "src/a.py"),
        ("sh install.sh", ["/deps.txt", "schema/"], "deps.txt a/schema/b.proto install.sh", "a/deps.txt package.json"),
        ("sh install.sh", ["*", "!*.md", "!install.sh"], "src/a.py", "docs/a.md install.sh"),
        ("make", [], "", "Makefile package.json"),
    ],
)
def test_inputs(setup, patterns, included, excluded):
    inputs = SetupInputs(setup, patterns)
    assert [path for path in f"{included} {excluded}".split() if inputs.includes(path)] == included.split()


@pytest.mark.parametrize(
    "setup",
    [
        *("pip install .", ".venv/bin/python -m pip -q install -r r.txt '.[dev]'", "uv pip install ./lib"),
        *("uv sync --no-editable", "python3 setup.py install", "npm ci && npm run build", "yarn; yarn build:all"),
        *("pnpm -r build", "npx prisma generate", "make", "(cd a && CC=clang make -j4)", "bash -c 'make all'"),
        *("./gradlew assemble", "cargo build --locked", "go install ./...", "uv run make", "npm ci\nnpx tsc"),
    ],
)
def test_a_build_is_recognised(setup):
    assert find_build_step(setup, {})


@pytest.mark.parametrize(
    "setup",
    [
        *("npm ci", "yarn install --immutable", "uv sync --frozen", "cargo fetch", "go mod download", "bundle install"),
        *("python3 -m venv .venv && .venv/bin/python -m pip install -e '.[dev]'", "pip install -r ./r.txt build cmake"),
        *("pip install ./a.whl", "npm install -g tsc", "test -d build # make", "echo make sure", "sh build.sh"),
        *(
            "go install example.org/tool@v1",
            "poetry install --with build",
            "(cd build && npm ci)",
            "uv sync --group build",
        ),
    ],
)
def test_installing_dependencies_is_not_a_build(setup):
    files = {
        "package.json": '{"scripts": {"prepare": "husky", "build": "tsc"}}',
        "a/package.json": "[",
        "r.txt": "-e .",
    }
    assert find_build_step(setup, files) is None


@pytest.mark.parametrize(
    ("setup", "path", "text", "expected"),
    [
        ("bin/setup", "bin/setup", "#!/bin/sh\npip install \\\n .", "`pip install .`"),
        ("npm ci", "web/package.json", '{"scripts": {"prepare": "tsc -b"}}', "`tsc -b` in web/package.json"),
        ("pip install -e .", "setup.py", "setup(ext_modules=[a])", "the extension module in setup.py"),
        ("make all TOKEN=dummy", "a", "", "`make all`"),
        ("npm ci", "setup.py", "setup(ext_modules=[a])", None),
        ("pip install -r r.txt", "r.txt", "six\n.[dev]\n", "`.[dev]` in r.txt"),
    ],
)
def test_a_build_in_a_file(setup, path, text, expected):
    assert find_build_step(setup, {path: text}) == expected


def test_a_quoted_path_and_a_submodule_are_inputs_unless_excluded():
    inputs = SetupInputs("sh 'my scripts/a b.sh'", ["!docs/theme"])
    assert inputs.includes("my scripts/a b.sh") and inputs.includes("vendor/lib", is_submodule=True)
    assert not inputs.includes("docs/theme", is_submodule=True)


@pytest.mark.parametrize(
    ("pattern", "expected_error"),
    [
        (" ", "is empty"),
        ("!", "is empty"),
        ("a.lock ", "white space"),
        ("#a", "comment"),
        ("./a.lock", '"/name"'),
        ("../a.lock", '"/name"'),
        ("a\\", "not a pattern"),
        ("[z-a]", "not a pattern"),
        ("/", "not a pattern"),
    ],
)
def test_a_pattern_that_can_match_nothing_is_refused(pattern, expected_error):
    assert expected_error in find_pattern_error(pattern)


def test_unmatched_patterns():
    patterns = ["*.lock", "/web/", "!gone", "pakage.json"]
    assert not any(map(find_pattern_error, patterns))
    assert list_unmatched_patterns(patterns, ["a/uv.lock", "web/package.json"]) == ["pakage.json"]


def test_the_key_changes_with_each_part_and_not_with_their_order():
    inputs = {"a": ("100644", "1"), "b\udce9": ("100644", "2")}
    parts = {"repository": "app", "base": "main", "setup": "make", "environment": "e"}
    parts |= {"inputs": inputs, "missing_content": []}
    changes = [{name: "other"} for name in ("repository", "base", "setup", "environment")]
    changes += [{"missing_content": ["lib"]}, {"inputs": {}}, {"inputs": inputs | {"a": ("100755", "1")}}]
    assert len({compute_setup_key(**parts | change) for change in [{}, *changes]}) == len(changes) + 1
    assert compute_setup_key(**parts) == compute_setup_key(**parts | {"inputs": dict(reversed(inputs.items()))})


def build_entry(result_id, **fields):
    defaults = {
        "key": "k",
        "repo": "app",
        "base": "main",
        "commit": "1",
        "setup_at": 100,
        "expires_at": 200,
        "size": 10,
    }
    return CacheEntry(id=result_id, **defaults | fields)


def test_a_result_is_current_until_the_lower_of_two_ages():
    entry = build_entry("a")
    assert is_current(entry, 199, 1000) and not is_current(entry, 200, 1000) and not is_current(entry, 160, 50)
    assert not is_current(entry, 0, 100), "the clock was set back"
    assert not is_current(build_entry("a", is_discarded=True), 100, 1000)


@pytest.mark.parametrize(
    ("used_ids", "max_size", "expected"),
    [
        ("", 50, "expired discarded"),
        ("", 20, "expired discarded oldest"),
        ("oldest discarded", 30, "expired older"),
        ("newest", 1, "expired discarded oldest older"),
    ],
)
def test_evictions(used_ids, max_size, expected):
    entries = [build_entry(name, used_at=time) for name, time in (("newest", 3), ("oldest", 1), ("older", 2))]
    entries += [
        build_entry("expired", used_at=4, expires_at=150),
        build_entry("discarded", used_at=5, is_discarded=True),
    ]
    assert [entry.id for entry in select_evictions(entries, used_ids.split(), 150, max_size)] == expected.split()


def test_a_broken_setup_runs_once_for_each_round_of_retries():
    failures, names, runs = SetupFailures(), ["a", "b", "c", "d"], []
    for name in names:
        failures.register_workspace(name)
    for order in (names, reversed(names), names[1:]):
        for name in order:
            if failures.take_unseen_failure(name) is None:
                runs.append(name)
                failures.record_failure(name, "exited with 1")
    assert runs == ["a", "d", "b"]
    failures.register_workspace("new")
    assert failures.take_unseen_failure("new") is None
    assert failures.is_charged("a") and not failures.is_charged("c")
    failures.record_success()
    assert not failures.is_charged("a")
    assert failures.take_unseen_failure("a") is None
