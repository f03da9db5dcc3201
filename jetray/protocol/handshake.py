"""The JSON of `INFO` and `CONNECT`.

Field names are nats-server's. Options that are malformed or contradict each other raise
`ProtocolError`.
"""

from msgspec import Struct, convert, field, json
from msgspec.structs import replace

from jetray.protocol.api import go_json
from jetray.protocol.framing import ProtocolError


class ServerInfo(Struct, kw_only=True, omit_defaults=True):
    """The JSON of `INFO`, with nats-server's field names."""

    server_id: str
    server_name: str
    version: str
    proto: int
    go: str  # clients insist on the field, so it names the Python that runs
    host: str
    port: int
    headers: bool
    auth_required: bool = False
    tls_required: bool = False
    tls_verify: bool = False
    max_payload: int
    jetstream: bool
    client_id: int = 0
    client_ip: str = ""
    nonce: str = ""
    cluster: str = ""
    connect_urls: tuple[str, ...] = ()
    ldm: bool = False
    connect_info: bool = False
    remote_account: str = ""
    acc_is_sys: bool = False
    api_lvl: int

    def frame(self) -> bytes:
        return b"INFO %b \r\n" % json.encode(self)


class ConnectOptions(Struct, frozen=True, kw_only=True):
    """The JSON of `CONNECT`. The defaults also hold for a client that has sent none."""

    verbose: bool = True
    pedantic: bool = True
    echo: bool = True
    headers: bool = False
    no_responders: bool = False
    protocol: int = 0  # from 1, the client takes `INFO` at any time
    auth_token: str = ""
    user: str = ""
    password: str = field(default="", name="pass")
    nkey: str = ""
    sig: str = ""
    name: str = ""
    lang: str = ""
    version: str = ""

    def without_secrets(self) -> "ConnectOptions":
        return replace(self, auth_token="", password="", sig="")


def decode_options(text: bytes) -> ConnectOptions:
    """Decode and validate the JSON of a `CONNECT`. Raises `ProtocolError`."""
    try:
        options = convert(go_json.loads(text, ConnectOptions), ConnectOptions)
    except ValueError as fault:
        raise ProtocolError(f"Parser Error: CONNECT: {fault}") from None
    if options.protocol not in (0, 1):
        raise ProtocolError("invalid client protocol")
    if options.no_responders and not options.headers:
        raise ProtocolError("no responders requires headers support")
    return options
