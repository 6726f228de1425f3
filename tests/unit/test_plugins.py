import sys

import pytest

from runtime import plugins
from runtime.domain.errors import SettingsError


@pytest.fixture
def installer(tmp_path, monkeypatch):
    def install_plugin(distribution, module, source):
        info = tmp_path / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[boardmate.actors]\nsweeper = {module}:Kind\n")
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        plugins._discover_entry_points.cache_clear()

    yield install_plugin
    plugins._discover_entry_points.cache_clear()


def test_a_kind_is_imported_only_when_loaded(installer):
    installer("acme", "acme_lazy", "Kind = 7")
    assert "sweeper" in plugins.list_kinds("actors")
    assert ("sweeper", "actors", "acme") in plugins.list_plugins()
    assert "acme_lazy" not in sys.modules
    assert plugins.load_kind("actors", "sweeper") == 7


def test_an_unknown_kind_lists_the_known_kinds(installer):
    installer("acme", "acme_known", "Kind = 7")
    with pytest.raises(SettingsError, match=r"'sweper' is not among.*choose from .*did you mean sweeper"):
        plugins.load_kind("actors", "sweper")


@pytest.mark.parametrize(
    ("source", "cause"), [("import absent_thing", "absent_thing"), ("raise SystemExit(3)", "SystemExit"), ("", "Kind")]
)
def test_a_broken_kind_is_named_with_its_cause(installer, source, cause):
    installer("acme", f"acme_{cause}", source)
    with pytest.raises(SettingsError, match=f"'sweeper'.* in acme.*failed to import.*{cause}"):
        plugins.load_kind("actors", "sweeper")


def test_two_packages_cannot_share_a_kind(installer):
    installer("acme", "acme_one", "Kind = 1")
    installer("rival", "rival_one", "Kind = 2")
    with pytest.raises(SettingsError, match="acme and rival each add 'sweeper'"):
        plugins.load_kind("actors", "sweeper")


def test_registrations_nest_and_are_removed_on_exit():
    with plugins.registered("tools", "mine", 1):
        with plugins.registered("tools", "mine", 2):
            assert plugins.load_kind("tools", "mine") == 2
        assert plugins.load_kind("tools", "mine") == 1
    assert "mine" not in plugins.list_kinds("tools")
