"""Ties a run to Locust's events, whether it is local or distributed.

Workers send their observations to the master every second. Before the master stops a run it has
every worker drain, and then audits them. A local runner is its own master and worker.
"""

import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import gevent
import msgspec
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from loadtest.scenarios import traffic
from loadtest.scenarios.audit import Audit, Observation
from loadtest.scenarios.session import Session, call

# Time for the last writes, and then for the drain.
FINISH_TIMEOUT_S = 2 * traffic.GIVE_UP_S + 10
COLLECT_S = 1
log = logging.getLogger("loadtest")


class Coordinator:
    """Starts this process's session, and on the master creates the streams and runs the audit."""

    def __init__(self, environment: Environment) -> None:
        assert environment.runner is not None
        self._environment = environment
        self._runner = environment.runner
        self._is_master = not isinstance(self._runner, WorkerRunner)
        self._is_worker = not isinstance(self._runner, MasterRunner)
        self._audit: Audit | None = None
        self._finished: set[str] = set()
        self.session: Session | None = None

        environment.events.test_start.add_listener(self._start)
        if self._is_master:
            environment.events.test_stopping.add_listener(self._drain_and_audit)
            self._runner.register_message("observations", self._on_observations)
            self._runner.register_message("finished", self._on_finished)
        if self._is_worker:
            self._runner.register_message("finish", self._finish, concurrent=True)
            self._runner.greenlet.spawn(self._send_observations_forever)

        gevent.signal_handler(signal.SIGINT, self._interrupt)
        # gevent's clock has stood still during the imports, and --run-time would count from then.
        gevent.get_hub().loop.update_now()

    def _interrupt(self) -> None:
        """Handle SIGINT. A KeyboardInterrupt could end the event loop that the drain needs."""
        if not self._is_master:
            self._finish()
        signal.raise_signal(signal.SIGTERM)

    def _settings(self) -> traffic.Settings:
        options: Any = self._environment.parsed_options
        return traffic.Settings(
            urls=(self._environment.host or options.host).split(","),
            token=options.token or None,
            replicas=options.replicas,
            size_bytes=options.size,
            batch_size=options.batch,
        )

    async def _replace_streams(self, *, create: bool) -> None:
        settings = self._settings()
        client = await traffic.connect(settings)
        try:
            await traffic.delete_streams(client)
            if create:
                await traffic.create_streams(client, settings.replicas)
        finally:
            await client.close()

    def _start(self, **_: object) -> None:
        if self._is_master:
            self._audit = Audit()
            self._finished.clear()
            call(self._replace_streams(create=True))
        if self._is_worker:
            self.session = Session(self._settings(), self._report_timing)
            call(self.session.start())

    def _report_timing(self, kind: str, name: str, seconds: float, error: Exception | None) -> None:
        self._environment.events.request.fire(
            request_type=kind,
            name=name,
            response_time=seconds * 1000,
            response_length=0,
            exception=error,
        )

    def _send_observations_forever(self) -> None:
        while True:
            gevent.sleep(COLLECT_S)
            self._send_observations()

    def _send_observations(self) -> None:
        if self.session and (observations := self.session.pop_observations()):
            self._runner.send_message("observations", msgspec.msgpack.encode(observations))

    def _finish(self, **_: object) -> None:
        if self.session:
            call(self.session.finish())
        self._send_observations()
        self._runner.send_message("finished")

    def _on_observations(self, msg: Any, **_: object) -> None:
        if self._audit:
            for observation in msgspec.msgpack.decode(msg.data, type=list[Observation]):
                self._audit.record(observation)

    def _on_finished(self, msg: Any, **_: object) -> None:
        self._finished.add(msg.node_id)

    def _drain_and_audit(self, **_: object) -> None:
        if self._audit is None:
            return
        processes = self._runner.worker_count if isinstance(self._runner, MasterRunner) else 1
        self._runner.send_message("finish")
        with suppress(TimeoutError), gevent.Timeout(FINISH_TIMEOUT_S, TimeoutError):
            while len(self._finished) < processes:
                gevent.sleep(traffic.RETRY_PAUSE_S)
        result, self._audit = self._audit.result(), None
        summary = msgspec.json.encode(result)
        log.info("Audit: %s", summary.decode())
        options: Any = self._environment.parsed_options
        if options.audit:
            Path(options.audit).write_bytes(summary)

        faults = [f"{name}: {count}" for name, count in result.broken_promises().items()]
        if len(self._finished) < processes:
            faults.append("a Locust worker did not finish")
        if self._runner.stats.total.num_requests == self._runner.stats.total.num_failures:
            faults.append("nothing succeeded")
        for fault in faults:
            log.error("Audit failed: %s", fault)
            self._runner.stats.log_error("audit", "promises", fault)
            self._environment.process_exit_code = 1
        if not faults:
            call(self._replace_streams(create=False))
