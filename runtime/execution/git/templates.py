"""Finds a repository's pull request template, in the places where forges look for one."""

from pathlib import PurePosixPath

from runtime.domain.ports.workspace import PullTemplate
from runtime.domain.text.formatting import UnreadableText, decode_text, remove_invisible_characters
from runtime.execution.git.command import Git

MAX_TEMPLATE_SIZE = 16 << 10
_STEMS = (
    *(".forgejo/pull_request_template", ".gitea/pull_request_template", ".gitlab/merge_request_templates/default"),
    *(".github/pull_request_template", "pull_request_template", "docs/pull_request_template"),
)
_SUFFIXES = (".md", ".markdown", ".txt", "", ".yaml", ".yml")
"""Both are in order of precedence."""


async def read_pull_template(git: Git, commit: str) -> PullTemplate | None:
    """Return the template of `commit`. The name's letter case is ignored, and so are symbolic links."""
    files: list[tuple[int, int, str, str, int]] = []
    directories = (f"{PurePosixPath(stem).parent}/" for stem in _STEMS)
    for entry in await git.list_paths("ls-tree", "-l", commit, "--", *directories):
        details, _, name = entry.partition("\t")
        (mode, _, blob, size), path = details.split(), PurePosixPath(name.lower())
        if mode.startswith("100") and (stem := str(path.parent / path.stem)) in _STEMS and path.suffix in _SUFFIXES:
            files.append((_STEMS.index(stem), _SUFFIXES.index(path.suffix), name, blob, int(size)))
    if not files:
        return None
    _, _, name, blob, byte_count = min(files)
    if byte_count > MAX_TEMPLATE_SIZE:
        return PullTemplate(name, None)
    try:
        text = remove_invisible_characters(decode_text((await git.run("cat-file", "blob", blob)).data)).strip()
    except UnreadableText:
        return PullTemplate(name, None)
    return PullTemplate(name, text) if text else None
