"""What keeps probes quick while hundreds of clients arrive. These count places, not time."""

import asyncio
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import uvloop

from headrace.engine.api.turns import Turns
from headrace.server.acceptor import Acceptor
from headrace.server.pacing import Paced


def test_a_probe_overtakes_a_burst_whose_order_is_kept():
    served = []

    async def note(scope, receive, send):
        served.append(scope["n"])

    async def burst():
        paced = Paced(note)
        scopes = [{"method": "POST", "n": n} for n in range(100)] + [{"method": "GET", "n": None}]
        await asyncio.gather(*(paced(scope, None, None) for scope in scopes))

    asyncio.run(burst())
    assert served.index(None) < 10
    assert [n for n in served if n is not None] == list(range(100))


def test_waiters_wake_in_order_and_a_few_in_each_turn():
    async def woken_by_turn():
        turns = Turns(4)
        waiters = [turns.loop.create_future() for _ in range(10)]
        waiters[0].cancel()
        waiters[5].cancel()
        for waiter in waiters:
            turns.wake(waiter)
        counts = []
        for _ in range(4):
            done = [waiter.done() for waiter in waiters]
            counts.append([*done, False].index(False))
            await asyncio.sleep(0)
        turns.wake(alone := turns.loop.create_future())
        return counts, alone.done()

    assert asyncio.run(woken_by_turn()) == ([4, 8, 10, 10], True)


def first_words(messages, close_early=False):
    """What connections said, in the order of their opening. All wait before any is taken."""
    opened = []

    class Noting(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.said = transport, asyncio.get_running_loop().create_future()
            opened.append(self.said)

        def data_received(self, data):
            self.said.set_result(data)
            self.transport.close()

        def eof_received(self):
            self.said.set_result(b"")

    async def serve(listener):
        acceptor = Acceptor(listener, Noting, None, per_turn=2)
        while len(opened) < (1 if close_early else len(messages)):
            await asyncio.sleep(0)
        acceptor.close()
        while len(opened) < len(messages):
            await asyncio.sleep(0)
        return await asyncio.gather(*opened)

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
        for message in messages:
            client = stack.enter_context(socket.create_connection(listener.getsockname()))
            client.sendall(message)
            client.shutdown(socket.SHUT_WR)
        return uvloop.run(asyncio.wait_for(serve(listener), 30))


def test_a_probe_is_opened_before_the_connections_ahead_of_it():
    others = [b"", b"GE", *(b"POST /%d" % n for n in range(60))]
    assert first_words([*others, b"GET /health"]) == [b"GET /health", *others]


def test_connections_that_were_taken_are_opened_when_the_port_closes():
    posts = [b"POST /%d" % n for n in range(60)]
    assert first_words(posts, close_early=True) == posts


def test_the_table_of_descriptors_is_grown_before_a_burst():
    code = """
import asyncio, socket
from headrace.server.acceptor import Acceptor
async def main():
    Acceptor(socket.create_server(("127.0.0.1", 0)), asyncio.Protocol, None, 1).close()
    print(open("/proc/self/status").read())
asyncio.run(main())
"""
    status = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert int(re.search(r"FDSize:\s+(\d+)", status)[1]) >= 1024
