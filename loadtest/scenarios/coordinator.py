"""Ties a run to Locust's events, whether it is local or distributed.

Workers send their observations to the master every second. Before the master stops a run it has
every worker drain, and then audits them. A local runner is its own master and worker.
"""

import logging
import signal
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gevent
import msgspec
from gevent.lock import Semaphore
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner
from msgspec.structs import replace
from nats.aio.client import Client

from jetray.locust import Connection
from jetray.login import Login
from loadtest.scenarios import streams
from loadtest.scenarios.audit import Audit, Observation
from loadtest.scenarios.session import Session
from loadtest.scenarios.settings import CannotRun, Settings

# Time for the last writes, and then for the drain.
FINISH_TIMEOUT_S = 2 * streams.GIVE_UP_S + 10
COLLECT_S = 1
# Room for the headers of a message, which count towards the server's limit.
HEADER_BYTES = 1280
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
        self._auditing = Semaphore()
        self._run = ""
        self._finished: set[str] = set()
        self._worker_faults: list[str] = []
        # Locust's own statistics may reach the master only after the audit.
        self._has_succeeded = False
        self.session: Session | None = None

        environment.events.test_start.add_listener(self._start)
        if self._is_master:
            environment.events.test_stopping.add_listener(self._drain_and_audit)
            # After a signal, Locust settles its exit code before it stops the run.
            environment.events.quitting.add_listener(self._drain_and_audit)
            self._runner.register_message("observations", self._on_observations)
            self._runner.register_message("finished", self._on_finished)
            self._runner.register_message("fault", self._on_fault)
        if self._is_worker:
            environment.events.request.add_listener(self._on_request)
            environment.events.test_stop.add_listener(self._close_session)
            self._runner.register_message("finish", self._finish, concurrent=True)
            self._runner.greenlet.spawn(self._send_observations_forever)

        gevent.signal_handler(signal.SIGINT, self._interrupt)
        # gevent's clock has stood still during the imports, and --run-time would count from then.
        gevent.get_hub().loop.update_now()

    def _interrupt(self) -> None:
        """Handle SIGINT. A KeyboardInterrupt could end a greenlet that the drain needs."""
        if not self._is_master:
            self._finish()
        signal.raise_signal(signal.SIGTERM)

    def login(self) -> Login:
        options: Any = self._environment.parsed_options
        return replace(Login.from_environment(), token=options.token or None)

    def _connection(self) -> Connection:
        return Connection(self._environment.host, self.login(), timeout_s=streams.ATTEMPT_S)

    def _start(self, **_: object) -> None:
        self._has_succeeded = False
        try:
            settings = Settings.from_options(self._environment.parsed_options)
            if self._is_master:
                self._create_streams(settings)
            if self._is_worker:
                self.session = Session(self._environment, settings, self._connection())
                self.session.start()
        except (CannotRun, *streams.OUTAGE) as error:
            self._close_session()
            log.error("Cannot run: %s", error)
            if not self._is_master:
                self._runner.send_message("fault", f"a Locust worker cannot run: {error}")
                return
            self._refuse(str(error))

    def _create_streams(self, settings: Settings) -> None:
        self._run = uuid.uuid4().hex
        with closing(self._connection()) as connection:
            most_bytes = connection.run(_max_payload) - HEADER_BYTES
            if max(map(len, settings.payloads)) > most_bytes:
                raise CannotRun(f"a payload may have {most_bytes} bytes at most on this server")
            streams.create(connection, settings, self._run)
        self._audit = Audit()
        self._finished.clear()
        self._worker_faults.clear()
        self._environment.process_exit_code = None

    def _refuse(self, why: str) -> None:
        """End the run before any user starts. Locust would ignore an exception from here."""
        self._audit = None
        self._runner.stats.log_error("run", "start", why)
        self._environment.process_exit_code = 1
        options: Any = self._environment.parsed_options
        gevent.spawn(self._runner.quit if options.headless else self._runner.stop)
        raise gevent.GreenletExit

    def _close_session(self, **_: object) -> None:
        if self.session:
            self.session.close()
            self.session = None

    def _send_observations_forever(self) -> None:
        while True:
            gevent.sleep(COLLECT_S)
            self._send_observations()

    def _send_observations(self) -> None:
        if self.session and (observations := self.session.pop_observations()):
            self._runner.send_message("observations", msgspec.msgpack.encode(observations))

    def _finish(self, **_: object) -> None:
        if self.session:
            self.session.finish()
        self._send_observations()
        self._runner.send_message("finished", self._has_succeeded)

    def _on_observations(self, msg: Any, **_: object) -> None:
        if self._audit:
            for observation in msgspec.msgpack.decode(msg.data, type=list[Observation]):
                self._audit.record(observation)

    def _on_finished(self, msg: Any, **_: object) -> None:
        self._finished.add(msg.node_id)
        self._has_succeeded |= msg.data

    def _on_request(self, exception: Exception | None = None, **_: object) -> None:
        self._has_succeeded |= exception is None

    def _on_fault(self, msg: Any, **_: object) -> None:
        log.error("%s", msg.data)
        self._worker_faults.append(msg.data)

    def _drain_and_audit(self, **_: object) -> None:
        with self._auditing:
            if self._audit:
                self._conclude(self._audit)

    def _conclude(self, audit: Audit) -> None:
        processes = self._runner.worker_count if isinstance(self._runner, MasterRunner) else 1
        self._runner.send_message("finish")
        with suppress(TimeoutError), gevent.Timeout(FINISH_TIMEOUT_S, TimeoutError):
            while len(self._finished) < processes:
                gevent.sleep(streams.RETRY_PAUSE_S)
        result, self._audit = audit.result(), None
        summary = msgspec.json.encode(result)
        log.info("Audit: %s", summary.decode())
        options: Any = self._environment.parsed_options
        if options.audit:
            Path(options.audit).write_bytes(summary)

        faults = [f"{name}: {count}" for name, count in result.broken_promises().items()]
        faults += self._worker_faults
        if len(self._finished) < processes:
            faults.append("a Locust worker did not finish")
        if not self._has_succeeded:
            faults.append("nothing succeeded")
        for fault in faults:
            log.error("Audit failed: %s", fault)
            self._runner.stats.log_error("audit", "promises", fault)
            self._environment.process_exit_code = 1
        if not faults:
            with closing(self._connection()) as connection:
                streams.delete(connection, self._run)


async def _max_payload(client: Client) -> int:
    return client.max_payload
