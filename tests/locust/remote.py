"""Runs a test's code in another process, since importing Locust patches the one that does it.

Each line of input is a JSON string of code. Each line of output has the value of the code's last
expression, and the requests that were reported to Locust meanwhile.
"""

import ast
import json
import sys
import traceback

import gevent
import gevent.socket
from locust import constant, events, task
from locust.env import Environment

from jetray.client import Event
from jetray.locust import Connection, NatsUser
from jetray.login import Login

environment = Environment(events=events)
reported = []


@events.request.add_listener
def record(request_type, name, response_time, response_length, exception, **_):
    error = exception and str(exception)
    reported.append([request_type, name, response_time, response_length, error])


def client_for(host, **attributes):
    """Return the client of a new user."""
    return type("Test", (NatsUser,), {"host": host} | attributes)(environment).client


def run(code, names):
    *statements, last = ast.parse(code).body
    if not isinstance(last, ast.Expr):
        statements, last = [*statements, last], ast.parse("None").body[0]
    exec(compile(ast.Module(statements, []), "test", "exec"), names)
    return eval(compile(ast.Expression(last.value), "test", "eval"), names)


def main():
    imported = Connection, Environment, Event, Login, NatsUser, client_for, constant, task
    names = {each.__name__: each for each in imported} | {"gevent": gevent, "events": events}
    while gevent.socket.wait_read(0) or (line := sys.stdin.readline()):
        try:
            answer = {"value": run(json.loads(line), names)}
        except Exception:
            answer = {"traceback": traceback.format_exc()}
        print(json.dumps(answer | {"reported": reported}, default=repr), flush=True)
        reported.clear()


if __name__ == "__main__":
    main()
