"""A brief jump of a host's wall clock does not expire messages."""

import time

from jetray.actors.replica import runner

HOUR_NS = 3600 * 10**9


async def test_a_short_jump_of_the_hosts_clock_expires_nothing(jetray_cluster, monkeypatch, caplog):
    stream = (await jetray_cluster.connect()).jetstream()
    await stream.add_stream(name="DAY", subjects=["day"], max_age=24 * 3600, num_replicas=3)
    for _ in range(10):
        await stream.publish("day", b"before")
    with monkeypatch.context() as patched:
        patched.setattr(runner, "time_ns", lambda: time.time_ns() + 48 * HOUR_NS)
        await stream.publish("day", b"during")
        assert (await stream.get_msg("DAY", 1)).data == b"before"
    await stream.publish("day", b"after")
    assert (await stream.stream_info("DAY")).state.messages == 12
    assert abs((await stream.get_msg("DAY", 12)).time.timestamp() - time.time()) < 600
    assert "clock has jumped by +172800" in caplog.text
