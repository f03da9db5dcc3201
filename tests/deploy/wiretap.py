"""Records what the test hosts send one another, to show that no secret is in it."""

import socket
import struct
import threading
from collections import defaultdict
from contextlib import suppress

_EVERY_PROTOCOL = 3
_IPV4, _TCP = 0x0800, 6
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 64 << 20
_FRAME_BYTES = 1 << 17
_CONNECTION_BYTES = 4 << 20  # kept of each direction; logins and settings come at the start
_POLL_S = 0.5
_TLS_HANDSHAKE = b"\x16\x03"


class Wiretap:
    """Listens to the TCP that reaches each test host, in their private network namespace."""

    def __init__(self):
        self._streams = defaultdict(bytearray)  # by source and destination
        self._opened = set()  # the streams whose start was seen
        self._socket = socket.socket(
            socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_EVERY_PROTOCOL)
        )
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._socket.settimeout(_POLL_S)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def stop(self):
        self._stop.set()
        self._thread.join()
        self._socket.close()

    def ports_with(self, secret):
        """The listening ports of the connections that carried `secret` as it is."""
        return {self._port(ends) for ends, data in self._streams.items() if secret.encode() in data}

    def ports(self, with_tls):
        """The listening ports of the connections that began with a TLS handshake, or without."""
        return {
            self._port(ends)
            for ends, data in self._streams.items()
            if ends in self._opened and data.startswith(_TLS_HANDSHAKE) == with_tls
        }

    def _port(self, ends):
        (_, source), (_, destination) = ends
        return destination if ends in self._opened else source

    def _listen(self):
        while not self._stop.is_set():
            with suppress(TimeoutError):
                packet, (interface, protocol, kind, *_) = self._socket.recvfrom(_FRAME_BYTES)
                to_a_host = interface.startswith("host") and kind == socket.PACKET_OUTGOING
                if to_a_host and protocol == _IPV4 and packet[9] == _TCP:
                    self._record(packet)

    def _record(self, packet):
        segment = packet[(packet[0] & 15) * 4 :]
        source, destination, offset, flags = struct.unpack_from("!HH8xBB", segment)
        ends = (packet[12:16], source), (packet[16:20], destination)
        if flags & 0x12 == 0x02:  # SYN without ACK
            self._opened.add(ends)
        payload = segment[(offset >> 4) * 4 :]
        if payload and len(self._streams[ends]) < _CONNECTION_BYTES:
            self._streams[ends] += payload
