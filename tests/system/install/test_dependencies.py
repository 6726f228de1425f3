"""Every library that the code imports is declared, and only its public names are imported."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[3]
SOURCE_PACKAGES = ("runtime", "actors", "adapters")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def list_external_imports(packages):
    """Return the dotted name of everything that `packages` import from outside the project."""
    names = set()
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.partition(".")[0] not in (*SOURCE_PACKAGES, "tests")}


@pytest.mark.parametrize(
    ("packages", "extras"),
    [(SOURCE_PACKAGES, ["discord", "slack", "temporal"]), (["tests"], PROJECT["optional-dependencies"])],
    ids=["source", "tests"],
)
def test_every_imported_library_is_declared(packages, extras):
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    declared, distributions = {canonicalize_name(Requirement(line).name) for line in lines}, packages_distributions()
    modules = {name.partition(".")[0] for name in list_external_imports(packages)} - sys.stdlib_module_names
    imported = {canonicalize_name(distributions.get(module, [module])[0]) for module in modules}
    assert "anyio" in imported
    assert imported - declared == set()


def test_no_private_name_of_a_library_is_imported():
    assert {name for name in list_external_imports(SOURCE_PACKAGES) if "._" in f".{name}"} == set()
