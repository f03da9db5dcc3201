"""Runs an actor that is slow to build and dies as it serves. Prints each life that gets so far."""

import os
import socket
import tempfile
from pathlib import Path

from jetray.actors.ray.local_ray import start_local_ray

LIVES = 2


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_local_ray(Path(scratch)),
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        import ray

        from jetray.actors.ray.ray_actors import serve_after_init

        @ray.remote(max_restarts=LIVES - 1)
        class Slow:
            def __init__(self, address):
                self.address = address
                # A first call makes Ray tell this process that it is restarting.
                ray.wait([ray.get_runtime_context().current_actor.rest.remote()], timeout=1)
                serve_after_init()

            def rest(self):
                pass

            def serve(self):
                socket.create_connection(self.address)
                os._exit(1)

        _kept = Slow.remote(server.getsockname())
        server.settimeout(50)
        for life in range(LIVES):
            server.accept()
            print("serving in life", life, flush=True)


if __name__ == "__main__":
    main()
