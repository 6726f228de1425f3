"""The fake's storage of uploaded files. It has no socket."""

import httpx

PUBLIC_FILE = b"Traceback: primrose\n"


def route_uploads(repo, requests, api_transport):
    """Return a transport that serves uploads, and logs them in `requests`. It passes the rest to `api_transport`."""

    async def handle_request(request):
        if request.url.host == "api.github.com" or request.url.path.startswith("/api/"):
            return await api_transport.handle_async_request(request)
        requests.append(request)
        return _serve_upload(repo, request)

    return httpx.MockTransport(handle_request)


def _serve_upload(repo, request):
    url, is_hosted = request.url, repo.site == "https://github.com"
    content = next((content for name, content in repo.uploads.items() if name in url.path), None)
    if url.host == "blobs.invalid":
        return httpx.Response(200, content=content or PUBLIC_FILE)
    if url.host == "private-user-images.githubusercontent.com":
        is_signed = float(url.params["jwt"]) > repo.clock() and url.params["v"] == "4"
        return httpx.Response(200, content=content) if is_signed else httpx.Response(404)
    if url.path == "/login":
        return httpx.Response(200, html="<title>Sign in</title>")
    if "public" in url.path or (content and not is_hosted and "authorization" in request.headers):
        return httpx.Response(302, headers={"location": f"https://blobs.invalid{url.path}"})
    return httpx.Response(404) if is_hosted else httpx.Response(302, headers={"location": "/login"})
