"""npm, pnpm, Yarn and Bun."""

import re

from runtime.cli.setup.toolchains.project import Project, Toolchain, get_table

_LOCK_FILES = {
    "pnpm": ("pnpm-lock.yaml",),
    "yarn": ("yarn.lock",),
    "bun": ("bun.lock", "bun.lockb"),
    "npm": ("package-lock.json", "npm-shrinkwrap.json"),
}
"""npm is last: beside another manager's lock file, its own is usually an accident."""
_NOT_A_TEST_RUN = re.compile(r"no test specified|--watch(All)?(?![\w=-])")


def detect_node(project: Project) -> Toolchain | None:
    if not project.find_file("package.json"):
        return None
    manifest = get_table(project.parse_file("package.json"))
    manager, _, version = str(manifest.get("packageManager")).partition("@")
    if manager not in _LOCK_FILES:
        manager = next((name for name, files in _LOCK_FILES.items() if project.find_file(*files)), "npm")
    lock_file = project.find_file(*_LOCK_FILES[manager])
    if manager == "npm":
        setup = "npm ci" if lock_file else "npm install --no-package-lock"
    elif lock_file is None:
        setup = f"{manager} install"
    elif manager == "yarn" and _is_yarn_berry(project, version):
        setup = "yarn install --immutable"
    else:
        setup = f"{manager} install --frozen-lockfile"
    return Toolchain(lock_file or "package.json", manager, setup, _get_test_command(manifest, manager))


def _is_yarn_berry(project: Project, version: str) -> bool:
    return not version.startswith("1.") if version else "\n__metadata:" in project.get_text("yarn.lock")


def _get_test_command(manifest: object, manager: str) -> str | None:
    script = get_table(manifest, "scripts").get("test")
    if not isinstance(script, str) or not script.strip() or _NOT_A_TEST_RUN.search(script):
        return None
    command = "bun run test" if manager == "bun" else f"{manager} test"  # `bun test` ignores the script
    return f"CI=true {command}" if "react-scripts" in script else command  # it would wait for changes
