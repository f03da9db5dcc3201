"""The table of requests that await a response."""

import asyncio

import pytest

from jetray.wire.pending_requests import PendingRequests


class FakeClock:
    """Has `call_later`, and runs the timers that `advance` reaches."""

    def __init__(self):
        self.now_s = 0.0
        self.timers = []

    def call_later(self, delay_s, function, *arguments):
        self.timers.append(FakeTimer(self, self.now_s + delay_s, lambda: function(*arguments)))
        return self.timers[-1]

    def advance(self, seconds):
        self.now_s += seconds
        while due := [timer for timer in self.timers if timer.due_s <= self.now_s]:
            due[0].cancel()
            due[0].run()


class FakeTimer:
    def __init__(self, clock, due_s, run):
        self.clock, self.due_s, self.run = clock, due_s, run

    def cancel(self):
        self.clock.timers.remove(self)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def timed_out():
    return []


@pytest.fixture
def table(clock, timed_out):
    return PendingRequests(clock.call_later, timed_out.append)


def test_a_request_is_popped_once_and_leaves_no_timer(table, clock, timed_out):
    id_ = table.add("a", 1)
    assert table.get(id_) == table.pop(id_) == "a"
    assert table.get(id_) is None and table.pop(id_) is None
    assert clock.timers == [] and timed_out == []


def test_each_request_times_out_at_its_own_time_and_a_late_response_finds_nothing(
    table, clock, timed_out
):
    slow, quick = table.add("slow", 5), table.add("quick", 1)
    clock.advance(1)
    assert timed_out == ["quick"] and table.pop(quick) is None and table.get(slow) == "slow"
    clock.advance(4)
    assert timed_out == ["quick", "slow"] and table.pop_all() == []


def test_ids_start_at_one_and_are_never_reused(table):
    assert table.pop(table.add("a", 1)) == "a"
    assert [table.add("b", 1), table.add("c", 1)] == [2, 3]


def test_a_broken_link_pops_only_its_own_requests_in_the_order_they_were_sent(table, clock):
    for request in ["n1 first", "n2", "n1 second"]:
        table.add(request, 1)
    assert table.pop_all(lambda request: request.startswith("n1")) == ["n1 first", "n1 second"]
    assert len(clock.timers) == 1
    assert table.pop_all() == ["n2"] and clock.timers == []


async def test_it_runs_on_an_event_loops_timers():
    loop = asyncio.get_running_loop()
    table = PendingRequests(loop.call_later, lambda future: future.set_result("timed out"))
    table.add(future := loop.create_future(), 0)
    assert await future == "timed out"
