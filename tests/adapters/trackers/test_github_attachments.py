"""Uploaded files on the fake GitHub. No request uses a socket."""

import anyio
import pytest

from runtime.domain.errors import Rejected
from runtime.domain.model.items import Attachment
from runtime.domain.ports.tracker import Attachments
from tests.support.fakes.github.harness import with_github
from tests.support.fakes.github.repository import SITE
from tests.support.fakes.github.storage import PUBLIC_FILE

HOSTED = "https://github.com"
UUID = "880fbe21-506b-458b-8be6-71ac826d92f5"


def list_token_hosts(github):
    return {request.url.host for request in github.upload_requests if "authorization" in request.headers}


@pytest.mark.parametrize(("site", "token_hosts"), [(HOSTED, set()), (SITE, {"github.invalid"})])
@with_github
async def test_private_images_are_fetched_from_every_kind_of_text(github, site, token_hosts):
    contents = [b"description", b"comment", b"review", b"inline"]
    links = list(map(github.repo.add_upload, contents))
    issue = github.repo.create_pull("teammate", "topic", body=f"![Crash dialog]({links[0]})")
    github.repo.add_comment(issue, "reviewer", f'<img width="60" alt="Image" src="{links[1]}" /> {links[0]}')
    github.repo.submit_review(issue, "reviewer", "COMMENTED", links[2], [("app.py", 11, f"See {links[3]}.")])
    thread = await github.client.read(await github.fetch_item(issue))
    comments = [*thread.comments, *await github.client.reviews("1")]
    assert isinstance(github.client, Attachments)
    async with github.record_requests() as requests:
        attachments = await github.client.list_attachments(thread.item, comments)
    assert not requests and attachments[0].name == "Crash dialog"
    expected = list(zip(links, [None, *(comment.id for comment in comments)], strict=True))
    assert [(attachment.url, attachment.comment_id) for attachment in attachments] == expected
    for _ in range(2):
        assert [await github.client.download_attachment(attachment, 100) for attachment in attachments] == contents
        await anyio.sleep(600)
    assert list_token_hosts(github) == token_hosts
    with pytest.raises(Rejected, match="more than 10 bytes"):
        await github.client.download_attachment(attachments[0], 10)


@pytest.mark.parametrize("site", [HOSTED, SITE])
@with_github
async def test_a_numbered_file_is_fetched_without_the_token(github, site):
    body = f"[log]({site}/user-attachments/files/1/public%20run.log), {site}/Acme/app/files/2/private.zip."
    item = await github.fetch_item(github.repo.create_issue("reviewer", "Crash", body))
    public, private = await github.client.list_attachments(item, [])
    assert (public.name, private.name) == ("public run.log", "private.zip")
    assert await github.client.download_attachment(public, 100) == PUBLIC_FILE
    with pytest.raises(Rejected, match="signed-in browser"):
        await github.client.download_attachment(private, 100)
    assert not list_token_hosts(github)


@pytest.mark.parametrize("site", [HOSTED])
@with_github
async def test_links_outside_the_repository_s_storage_are_neither_listed_nor_fetched(github, site):
    links = [
        f"https://images.invalid/user-attachments/assets/{UUID}",
        f"https://github.com.invalid/user-attachments/assets/{UUID}",
        f"https://github.com@images.invalid/user-attachments/assets/{UUID}",
        f"http://github.com/user-attachments/assets/{UUID}",
        f"https://github.com/acme/other/assets/1/{UUID}",
        "https://github.com/acme/other/files/1/keys.txt",
        "https://github.com/acme/app/files/1/../../../other/raw/main/keys.txt",
        "https://github.com/acme/app/blob/main/logo.png",
    ]
    item = await github.fetch_item(github.repo.create_issue("reviewer", "Crash", "\n".join(links)))
    assert await github.client.list_attachments(item, []) == []
    for link in links:
        with pytest.raises(Rejected, match="not in the storage"):
            await github.client.download_attachment(Attachment(url=link, name="file"), 100)
    assert not github.upload_requests
