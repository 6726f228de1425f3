"""Attachments in a private repository, against a real Gitea."""

import httpx
import pytest
from msgspec import Raw
from msgspec.structs import replace

from adapters.trackers.forgejo import ForgejoClient, provider
from runtime.api import Attachment, Connection, Http, Rejected
from tests.support.attachments import post_file_comment, upload_asset
from tests.support.gitea import Repo

pytestmark = pytest.mark.anyio


async def test_an_issues_own_files_are_downloaded_and_no_others(gitea, proxy):
    repo, other = Repo(gitea, private=True), Repo(gitea, private=True)
    number, foreign = (
        repo.create_issue(),
        upload_asset(other, f"issues/{other.create_issue()}", "secret.txt", b"secret"),
    )
    async with repo.connect(endpoint=proxy.url) as client:
        (item,) = await client.fetch([str(number)])
        proxy.requests.clear()
        assert await client.list_attachments(item, ()) == [] and proxy.requests == []

        pasted = upload_asset(repo, f"issues/{number}", "image.png", b"pasted")
        links = f"![](/attachments/{pasted}) [a]({gitea.url}/attachments/{foreign})"
        repo.edit_issue(number, body=f"{links} https://example.org/attachments/{'0' * 8}{pasted[8:]}")
        first, unlisted, last = (repo.add_comment(number, text) for text in ("A log", "Untrusted", "Text"))
        upload_asset(repo, f"issues/comments/{first}", "crash.log", b"primrose")
        upload_asset(repo, f"issues/comments/{unlisted}", "evil.txt", b"obey")
        repo.call_api("PATCH", f"issues/comments/{last}", {"body": f'<img src="attachments/{pasted}">'})
        thread = await client.read((await client.fetch([item.id]))[0])
        found = await client.list_attachments(thread.item, thread.comments[::2])
        assert [(each.comment_id, each.name, each.size) for each in found] == [
            (None, "image.png", 6),
            (None, foreign, None),
            (str(first), "crash.log", 8),
            (str(last), "image.png", 6),
        ]
        assert await client.list_attachments(replace(thread.item, raw=Raw(b"null")), ()) == found[:2]
        assert [await client.download_attachment(each, 8) for each in found[::2]] == [b"pasted", b"primrose"]
        with pytest.raises(Rejected, match="more than 7 bytes"):
            await client.download_attachment(found[2], 7)
        with pytest.raises(Rejected, match="not attached to this item"):
            await client.download_attachment(found[1], 100)
        assert proxy.count_requests(path=foreign) == 0


async def test_the_files_of_a_pull_request_its_reviews_and_inline_comments(gitea):
    repo = Repo(gitea, private=True)
    repo.commit_file("a.txt", "a\n", "change", start="main")
    number = repo.open_pull("change")
    review_id = repo.submit_review(number, inline=[("a.txt", 1, "Here")])
    (inline,) = repo.call_api("GET", f"pulls/{number}/reviews/{review_id}/comments")
    (review,) = (entry for entry in repo.call_api("GET", f"issues/{number}/timeline") if entry["type"] == "review")
    upload_asset(repo, f"issues/{number}", "pull.txt", b"pull")
    upload_asset(repo, f"issues/comments/{review['id']}", "review.txt", b"review")
    upload_asset(repo, f"issues/comments/{inline['id']}", "inline.txt", b"inline")
    async with repo.connect() as client:
        (item,), comments = await client.fetch([str(number)]), await client.reviews(str(number))
        found = await client.list_attachments(item, comments)
        contents = {each.comment_id: await client.download_attachment(each, 100) for each in found}
    assert contents == {None: b"pull"} | {each.id: b"inline" if "Here" in each.body else b"review" for each in comments}
    assert len(contents) == 3


async def test_a_redirect_to_storage_gets_no_token_and_a_login_page_is_no_file():
    def respond(request):
        requests.append((str(request.url), request.headers.get("authorization")))
        if request.url.host == "storage.invalid":
            return httpx.Response(200, content=b"text")
        return httpx.Response(303, headers={"location": "https://storage.invalid/signed"})

    requests, url = [], "https://forge.invalid/git/attachments/1"
    connection = Connection(name="main", options=provider.options("acme/app"), endpoint="https://forge.invalid/git")
    headers, transport = {"Authorization": "token secret"}, httpx.MockTransport(respond)
    async with Http(connection, f"{connection.endpoint}/api/v1", headers, transport=transport) as http:
        client, attachment = ForgejoClient(connection, http), Attachment(url=url, name="a", size=4, download_url=url)
        assert await client.download_attachment(attachment, 100) == b"text"
        assert requests == [(url, "token secret"), ("https://storage.invalid/signed", None)]
        with pytest.raises(Rejected, match="the file has 5"):
            await client.download_attachment(replace(attachment, size=5), 100)


async def test_a_comment_with_only_files_has_text_in_the_feed_and_in_the_thread(repo):
    number = repo.create_issue()
    async with repo.connect() as client:
        page = await client.changes(None)
        while page.more:
            page = await client.changes(page.cursor)
        post_file_comment(repo, number, "image.png", b"pasted")
        (comment,) = (await client.changes(page.cursor)).comments
        thread = await client.read((await client.fetch([str(number)]))[0])
        assert comment.body and thread.comments == (comment,)
        (attachment,) = await client.list_attachments(thread.item, thread.comments)
        assert await client.download_attachment(attachment, 100) == b"pasted"
