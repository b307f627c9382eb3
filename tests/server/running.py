"""A server in a process of its own, and plain HTTP calls to it."""

import http.client
import json
import os
import socket
import sys
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import jsonschema
import psutil

from tests.server.nursery import ROOT, Forked

# The real command line, with the parrot in the engine's place.
_MAIN = """
import functools, signal, headrace.cli, headrace.server.launch as launch
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
launch.serve = functools.partial(launch.serve, engine_module="tests.parrot")
headrace.cli.main()
"""
PARROT = ("-c", _MAIN, "serve")
ENDLESS = {"input_ids": [50], "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}


def eventually(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.02)
    return value


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events_of(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in events]


class Server:
    """`command` is what `program` gets before the model. Otherwise it is forked, with `engine`."""

    def __init__(
        self,
        folder,
        model,
        *flags,
        command=None,
        program=sys.executable,
        cwd=ROOT,
        engine="tests.parrot",
        key=None,
        env=(),
    ):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.key, self.tls = key, None
        self._log, self._requests = folder / "server.log", folder / "requests.jsonl"
        words = [str(model), "--port", str(self.port), *flags]
        env = {"PARROT_LOG": str(self._requests)} | dict(env)
        with self._log.open("w") as log:
            if command is None:
                self.process = Forked(["serve", *words], engine, env, self._log)
            else:
                line, output = [program, *command, *words], {"stdout": log, "stderr": log}
                self.process = psutil.Popen(line, cwd=cwd, env=os.environ | env, **output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):  # it may have been ending just then
                self.process.kill()
        self.process.wait()

    def until_ready(self):
        eventually(lambda: self.health() == 200)
        return self

    def health(self):
        assert self.process.poll() is None, self.log
        try:
            return self.call("/health").status
        except OSError:
            return None

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine(self):
        return eventually(self.process.children)[0]

    @property
    def decoder(self):
        """The only worker for media."""
        children = self.process.children()
        [worker] = (c for c in children if not gone(c) and "media_workers" in c.cmdline()[-1])
        return worker

    def submitted(self, count=1):
        """The last requests that reached the engine."""
        return [json.loads(line) for line in self._requests.read_text().splitlines()[-count:]]

    def running(self):
        return self.call("/server_info").json["internal_states"][0]["running"]

    def open(self, path, body=None, method=None, headers=()):
        """A connection on which the request has been sent."""
        if self.tls is None:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        else:
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)
        own = {"content-type": "application/json"}
        own |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method or ("POST" if data else "GET"), path, data, own | dict(headers))
        return connection

    def call(self, *arguments, **keywords):
        with closing(self.open(*arguments, **keywords)) as connection:
            reply = connection.getresponse()
            text = reply.read().decode()
        parsed = strict_json(text) if "json" in reply.getheader("content-type", "") else None
        return SimpleNamespace(status=reply.status, text=text, json=parsed, headers=reply.headers)

    def generate(self, text=None, params=None, **fields):
        reply = self.call("/generate", {"text": text, "sampling_params": params} | fields)
        assert reply.status == 200, reply.text
        return events_of(reply.text) if fields.get("stream") else reply.json


def check_described(server, path, body, status="200"):
    """The body fits the route's schema, and has every top-level field that the schema names."""
    [operation] = server.call("/openapi.json").json["paths"][path].values()
    schema = operation["responses"][status]["content"]["application/json"]["schema"]
    jsonschema.validate(body, schema)
    shape = schema.get("anyOf", [schema])[0]
    first = body[0] if isinstance(body, list) else body
    assert shape.get("items", shape)["properties"].keys() <= first.keys()
