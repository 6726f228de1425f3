"""The diff that the operator reviews, read from the fleet's cache with real git."""

import pytest

from runtime.domain.errors import WorkspaceError
from runtime.domain.ports.workspace import PatchRequest, RemoteBranch
from runtime.domain.text.patch_parsing import MAX_FILE_LINES, MAX_FILES, MAX_LINE_LENGTH
from runtime.execution.git.patches import _SectionReader
from tests.system.workspace.conftest import SECRET

pytestmark = pytest.mark.anyio


def locate_branch(git_env):
    return RemoteBranch(repo=git_env.build_spec().repo, branch="item")


async def read_patch(git_env, head, **options):
    request = PatchRequest(head=head, base="main", secrets=[SECRET], **options)
    return await git_env.workspaces.read_patch(locate_branch(git_env), request)


def list_lines(file):
    return [line for hunk in file.hunks for line in hunk.lines]


async def test_every_kind_of_change_is_shown_within_the_limits(git_env):
    git_env.push_as_person("main", "seq 30 > long; seq 50 > old; echo x > link")
    git_env.run_as_person(
        "git checkout -qb item; sed -i 's/^20$/diff --git a b/' long; git mv old 'né w'; git rm -q b; chmod +x a;"
        "printf '\\0' > binary; rm link; ln -s a link; seq 100000 > generated; printf '%03000d\\n' 0 > minified;"
        f"printf 'a\\342\\200\\256b\\033[0m\\351\\r\\n{SECRET}' > hidden;"
        "mkdir z; for n in $(seq 300); do : > z/$n; done; git add .; git commit -qm Theirs; git push -q origin item"
    )
    head = git_env.run_as_person("git rev-parse HEAD")
    git_env.push_as_person("main", "echo later > later")
    patch = await read_patch(git_env, head)
    files = {file.path: file for file in patch.files}
    assert (len(files), patch.file_count, patch.is_complete) == (MAX_FILES, 309, False)
    assert (files["a"].old_mode, files["a"].new_mode, files["a"].hunks) == ("100644", "100755", ())
    assert (files["b"].status, files["binary"].is_binary, files["z/1"].status) == ("deleted", True, "added")
    assert (files["né w"].status, files["né w"].old_path) == ("renamed", "old")
    assert (files["link"].new_mode, list_lines(files["link"])[:2]) == ("120000", ["-x", "+a"])
    (hunk,) = files["long"].hunks
    assert (hunk.old_start, hunk.new_start, hunk.lines[3:5]) == (17, 17, ("-20", "+diff --git a b"))
    assert list_lines(files["hidden"])[:2] == ["+a⟨U+202E⟩b⟨U+001B⟩[0m⟨0xE9⟩⟨CR⟩", "+***"]
    assert (files["generated"].added_count, len(list_lines(files["generated"]))) == (100_000, MAX_FILE_LINES)
    assert list_lines(files["minified"]) == [f"+{'0' * MAX_LINE_LENGTH}…"]
    assert [path for path, file in files.items() if file.is_truncated] == ["generated", "minified"]
    assert [path for path, file in files.items() if file.has_invisible_characters] == ["hidden"]


async def test_the_diff_is_of_the_named_commit_and_needs_no_workspace(git_env):
    workspace = await git_env.open_workspace()
    script = "echo '* -diff' > .gitattributes; git config diff.external true; echo two > a"
    first = (await git_env.publish_work(workspace, script)).head
    assert await workspace.remove()
    git_env.restart_fleet()
    stored = await read_patch(git_env, first, may_fetch=False)
    assert list_lines(stored.files[1]) == ["-one", "+two"]

    git_env.push_as_person("item", "echo three > a")
    second = git_env.run_as_person("git rev-parse HEAD")
    with pytest.raises(WorkspaceError, match="has not been fetched"):
        await read_patch(git_env, second, may_fetch=False)
    assert list_lines((await read_patch(git_env, second)).files[1]) == ["-one", "+three"]
    assert await read_patch(git_env, first) == stored

    states = []
    for script in ("echo other > b", "echo other > a", "git merge -s ours --no-commit origin/item"):
        git_env.push_as_person("main", script)
        states.append(await git_env.workspaces.read_branch(locate_branch(git_env), None, 0))
    assert [(state.head, state.mergeability) for state in states] == [
        (second, mergeability) for mergeability in ("clean", "conflicted", "merged")
    ]


async def test_protected_changes_show_their_invisible_characters(git_env):
    workspace = await git_env.open_workspace(protected_paths=("ci",))
    await git_env.run_as_agent(workspace, "printf 'run\\342\\200\\213\\n' > ci; echo two > a")
    approval = (await workspace.commit("Ours")).approval
    assert [(file.path, list_lines(file)) for file in approval.patch.files] == [("ci", ["+run⟨U+200B⟩"])]
    assert approval.patch.is_complete and "+run⟨U+200B⟩" in approval.description


@pytest.mark.parametrize("chunk_size", [1, 5, 12, 100])
def test_sections_do_not_depend_on_chunk_boundaries(chunk_size):
    data, reader = b"diff --git a\n+diff --git x\ndiff --git b\n-y\n", _SectionReader()
    for start in range(0, len(data), chunk_size):
        reader.read_chunk(data[start : start + chunk_size])
    assert [section for section, _ in reader.finish_sections()] == [b"a\n+diff --git x\n", b"b\n-y\n"]
