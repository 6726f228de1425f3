"""Images for tests, and uploads to a real Gitea."""

from io import BytesIO

import httpx
from PIL import Image


def build_image(image_format="PNG", size=(40, 30), color="red", mode="RGB", **options):
    Image.new(mode, size, color).save(output := BytesIO(), image_format, **options)
    return output.getvalue()


def upload_asset(repo, owner_path, name, content, by="reviewer"):
    """Attach a file to `issues/N` or `issues/comments/N`, and return its UUID."""
    url, headers = f"/api/v1/repos/{repo.name}/{owner_path}/assets", {"Authorization": f"token {repo.tokens[by]}"}
    reply = repo.gitea.http.post(url, files={"attachment": (name, content)}, headers=headers)
    return reply.raise_for_status().json()["uuid"]


def post_file_comment(repo, number, name, content, by="reviewer"):
    """Post a comment with a file and no text, as a browser does. The API refuses an empty comment."""
    with httpx.Client(base_url=repo.gitea.url, trust_env=False) as browser:
        browser.post("/user/login", data={"user_name": by, "password": repo.gitea._password})
        browser.get(f"/{repo.name}/issues/{number}")
        browser.headers["x-csrf-token"] = browser.cookies.get("_csrf", "")
        uuid = browser.post(f"/{repo.name}/issues/attachments", files={"file": (name, content)}).json()["uuid"]
        browser.post(f"/{repo.name}/issues/{number}/comments", data={"files": uuid}).raise_for_status()
