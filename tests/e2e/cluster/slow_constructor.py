"""Runs a Ray actor that is slow to construct, and that exits as soon as it serves.

Prints a line for each incarnation of the actor that gets as far as serving.
"""

import os
import socket
import tempfile
from pathlib import Path

from jetray.actors.ray.local_ray import start_local_ray

INCARNATIONS = 2


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_local_ray(Path(scratch)),
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        import ray

        from jetray.actors.ray.ray_actors import serve_after_init

        @ray.remote(max_restarts=INCARNATIONS - 1)
        class Slow:
            def __init__(self, address):
                self.address = address
                # A first call makes Ray tell this process that it is restarting.
                ray.wait([ray.get_runtime_context().current_actor.noop.remote()], timeout=1)
                serve_after_init()

            def noop(self):
                pass

            def serve(self):
                socket.create_connection(self.address)
                os._exit(1)

        _kept = Slow.remote(server.getsockname())
        server.settimeout(50)
        for incarnation in range(INCARNATIONS):
            server.accept()
            print("serving in incarnation", incarnation, flush=True)


if __name__ == "__main__":
    main()
