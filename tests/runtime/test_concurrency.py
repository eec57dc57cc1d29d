"""The controller against servers that are only arithmetic."""

import heapq

import pytest

from rlmlog.runtime.agents.concurrency import MOST_PLACES, USUAL_PLACES, Concurrency


def serve(slots, calls=2000, refuses_above=None, stated=None):
    """A call takes a second in one of the slots. Gives the most calls in flight, the longest wait, and the 429s."""
    concurrency, now, flying, free = Concurrency(stated), 0.0, [], [0.0] * slots
    peak = longest = refused = 0
    while calls or flying:
        while calls and len(flying) < concurrency.places:
            start, calls = concurrency.begin(len(flying)), calls - 1
            is_refused = refuses_above is not None and len(flying) >= refuses_above
            if not is_refused:
                heapq.heappush(free, end := max(now, heapq.heappop(free)) + 1)
            heapq.heappush(flying, (now + 0.01 if is_refused else end, now, is_refused, start))
            peak = max(peak, len(flying))
        now, began, is_refused, start = heapq.heappop(flying)
        if is_refused:
            concurrency.failed(start, True)
            calls, refused = calls + 1, refused + 1
        else:
            concurrency.answered(start, now - began, calls > 0)
            longest = max(longest, now - began)
    return peak, longest, refused


def test_it_rises_by_itself_where_the_server_keeps_up_and_never_past_a_stated_limit():
    assert serve(1000)[0] == MOST_PLACES
    assert serve(1000, stated=20)[0] == 20


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_a_local_servers_queue_stays_short(slots):
    assert serve(slots)[1] <= 2.5 * USUAL_PLACES / slots


@pytest.mark.parametrize("allowed", [3, 40])
def test_it_backs_off_from_refusals(allowed):
    assert serve(1000, refuses_above=allowed)[2] < 2000 / (2 if allowed == 3 else 10)
