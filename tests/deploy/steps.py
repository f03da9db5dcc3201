"""What the steps of a scenario share: waiting, and asking a node directly."""

import json
import socket

from tests.support.waiting import eventually

STEP_TIMEOUT_S = 600
POLL_S = 0.5
CLIENT_PORT = 4222


async def until(condition):
    return await eventually(condition, STEP_TIMEOUT_S, POLL_S)


def admits(address, token):
    with socket.create_connection((address, CLIENT_PORT), STEP_TIMEOUT_S) as connection:
        connect = json.dumps({"auth_token": token, "verbose": False})
        connection.sendall(f"CONNECT {connect}\r\nPING\r\n".encode())
        with connection.makefile("rb") as lines:
            return next(line for line in lines if not line.startswith(b"INFO")) == b"PONG\r\n"


def takes_clients(address):
    try:
        socket.create_connection((address, CLIENT_PORT), STEP_TIMEOUT_S).close()
    except ConnectionRefusedError:
        return False
    return True
