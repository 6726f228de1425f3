"""Locates the real components. A missing one skips the test, or fails it if BOARDMATE_REQUIRE_ALL is set."""

import os
import shutil

import pytest


def report_missing(component):
    if os.environ.get("BOARDMATE_REQUIRE_ALL"):
        pytest.fail(f"{component} is required but was not found")
    pytest.skip(f"{component} was not found")


def find_program(name):
    """Return the path in BOARDMATE_TEST_<NAME>, or else the path of `name` on PATH."""
    return os.environ.get(get_variable_name(name)) or shutil.which(name) or report_missing(name)


def find_configured_program(name):
    """Return the path in BOARDMATE_TEST_<NAME>. PATH is not searched, because an agent there may be logged in."""
    return os.environ.get(get_variable_name(name)) or report_missing(f"{name} (set {get_variable_name(name)})")


def get_variable_name(name):
    return "BOARDMATE_TEST_" + name.upper().replace("-", "_")
