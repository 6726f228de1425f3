"""GitHub's rate limits, on a virtual clock."""

from bisect import bisect_left
from itertools import pairwise

import anyio
import pytest

from runtime.domain.errors import RateLimited
from tests.support.fakes.github.harness import get_time, with_github


def count_peak_requests(times, seconds):
    return max(bisect_left(times, start + seconds) - index for index, start in enumerate(times))


@with_github
async def test_twenty_busy_agents_stay_inside_the_write_limits(github):
    async def post_comments(number):
        while True:
            try:
                await github.client.comment(number, "Progress", "key")
            except RateLimited as error:
                await anyio.sleep(error.retry_after)

    with anyio.move_on_after(2 * 3600):
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(post_comments, str(github.repo.create_issue("reviewer", "Work").number))
    times = [request.time for request in github.server.requests]
    assert set(github.server.statuses) == {201}
    assert count_peak_requests(times, 60) <= 80
    assert 450 <= count_peak_requests(times, 3600) <= 500
    assert max(later - earlier for earlier, later in pairwise(times)) < 300, "a lease could not be renewed"


@with_github
async def test_without_write_limits_the_fake_throttles_and_the_client_pauses(github):
    github.repo.create_issue("reviewer", "Work")
    async with github.connect(options={"writes_per_minute": 6000, "writes_per_hour": 60_000}) as client:
        for _ in range(80):
            await client.comment("1", "Progress", "key")
        for attempt in (lambda: client.comment("1", "More", "key"), client.candidates):
            with pytest.raises(RateLimited) as raised:
                await attempt()
        assert github.server.statuses[80:] == [403]
        await anyio.sleep(raised.value.retry_after)
        assert (await client.comment("1", "More", "key")).body == "More"


@with_github
async def test_nothing_is_sent_between_the_last_of_the_quota_and_its_reset(github):
    github.service.quota = 2
    for number in "12":
        await github.fetch_item(github.repo.create_issue("reviewer", number))
    with pytest.raises(RateLimited) as raised:
        await github.client.candidates()
    assert github.server.statuses == [200, 200]
    await anyio.sleep(raised.value.retry_after)
    assert len(await github.client.candidates()) == 2


@with_github
async def test_a_quota_exhausted_by_others_pauses_until_its_reset(github):
    github.service.usage["agent"] = 5000, int(get_time()) + 1200
    with pytest.raises(RateLimited) as raised:
        await github.client.candidates()
    assert 1200 <= raised.value.retry_after <= 1202


@pytest.mark.parametrize(
    ("status", "error_body"),
    [
        (403, {"message": "You have exceeded a secondary rate limit."}),
        (429, None),
        (422, {"message": "Validation Failed", "errors": [{"code": "abuse", "message": "was submitted too quickly"}]}),
    ],
)
@with_github
async def test_throttling_without_a_retry_time_doubles_the_delay(github, status, error_body):
    github.server.inject_fault("POST", "", status, error_body, times=4)
    delays = []
    for pause in (0, 0, 3600, 0):
        with pytest.raises(RateLimited) as raised:
            await github.client.comment("1", "Hello", "key")
        delays.append(raised.value.retry_after)
        await anyio.sleep(delays[-1] + pause)
    assert delays == [60, 120, 240, 60]
