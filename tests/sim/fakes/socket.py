"""A client's socket to a gateway: a stream of bytes each way, in order and without loss."""

from tests.sim.fakes.world import Violation

READ_BYTES = 256_000  # the most that uvloop reads at a time
_DELAY_S = 0.00003


class Socket:
    """The gateway's `ByteStream`. It gets at most one read in a turn, and none while paused.

    A share `cut_share` of the reads end at a random byte.
    """

    def __init__(self, process, on_data, cut_share=0.0, read_bytes=READ_BYTES):
        self.ip, self.port, self.tls = "127.0.0.1", 0, None
        self.connection = None  # once it has been accepted
        self.unread = bytearray()
        self.paused = False
        self._process, self._world = process, process.world
        self._on_data = on_data
        self._cut_share, self._read_bytes = cut_share, read_bytes
        self._readable = False  # a read is scheduled

    def send(self, data):
        """Write at the client's end."""
        self.unread += data
        if not self._readable:
            self._readable = True
            self._world.after(_DELAY_S, self._process.call_soon, self._read)

    def _read(self):
        self._readable = False
        if self.paused or not self.unread:
            return
        size = min(len(self.unread), self._read_bytes)
        if self._cut_share and self._world.chance(self._cut_share):
            size = self._world.random.randint(1, size)
        data = bytes(self.unread[:size])
        del self.unread[:size]
        self.connection.on_data(data)
        self._read_next_turn()

    def _read_next_turn(self):
        if self.unread and not (self._readable or self.paused):
            self._readable = True
            self._process.call_soon(self._read)

    # What the gateway calls.

    def write(self, data):
        self._world.after(_DELAY_S, self._on_data, bytes(data))
        return 0

    def pause_reading(self):
        self._world.reach("reading paused")
        self.paused = True

    def resume_reading(self):
        self.paused = False
        self._read_next_turn()

    def pending_bytes(self):
        return 0

    def shut_down(self):
        raise Violation(f"{self._process.address} closes the connection of a sound client")

    abort = shut_down
