"""Recognises a git remote on GitLab, for `boardmate init`."""

from urllib.parse import urlsplit

from runtime.api import Hosted, Recognised

PUBLIC_SITE = "https://gitlab.com"
_SUB_PATH = "gitlab"


def recognise_host(hosted: Hosted) -> Recognised:
    """A path consists of groups. Only `/gitlab`, on a host that is not named so itself, is taken for a sub-path."""
    if hosted.site.lower() in (PUBLIC_SITE, "https://www.gitlab.com"):
        return Recognised("sure", {"repo": hosted.repo})
    endpoint, (first, _, repo) = hosted.site, hosted.repo.partition("/")
    if first.lower() == _SUB_PATH and "/" in repo and not (urlsplit(endpoint).path or "gitlab" in hosted.host):
        return Recognised("sure", {"endpoint": f"{endpoint}/{first}", "repo": repo})
    has_gitlab_name = "gitlab" in hosted.host or "gitlab" in endpoint.lower()
    return Recognised("sure" if has_gitlab_name else "possible", {"endpoint": endpoint, "repo": hosted.repo})
