"""Several API processes on one port and one engine, and the pipes between processes."""

import asyncio
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from headrace.core.errors import LaunchError, RequestError
from headrace.core.options import ServerArgs
from headrace.engine.api.peers import PeerLost, Peers
from headrace.engine.pipe import Pipe, pipe_ends
from headrace.server.listening import open_port
from tests.parrot import END_ID, logprob
from tests.server.running import Server, events_of, eventually, gone
from tests.server.scraping import Scrape


def connection_to(server, process, stack):
    """A kept connection that the kernel happened to give to this process."""
    for _ in range(200):
        connection = stack.enter_context(closing(server.open("/health")))
        connection.getresponse().read()
        ours = connection.sock.getsockname()
        if any(each.raddr == ours for each in process.net_connections("tcp")):
            return connection
    raise AssertionError("it never got a connection")


def stream_on(connection, rid):
    body = b'{"input_ids": [50], "stream": true, "rid": "%b", "sampling_params": %b}'
    params = b'{"max_new_tokens": null, "ignore_eos": true}'
    connection.request("POST", "/generate", body % (rid.encode(), params))
    return connection.getresponse()


def test_two_processes_act_as_one_server_and_end_together(tmp_path, tiny_model):
    flags = ("--tokenizer-worker-num", "2", "--random-seed", "1", "--stream-output")
    with Server(tmp_path, tiny_model, *flags) as server, ExitStack() as stack:
        children = server.until_ready().process.children()
        (follower,) = [each for each in children if "headrace.server.crew" in each.cmdline()]

        def ask(n):
            prompt = list(range(10 + n, 20 + 2 * n))
            reply = server.generate(input_ids=prompt, return_logprob=True, logprob_start_len=0)
            assert reply["output_ids"] == [*prompt, END_ID]
            for side, tokens in (("input", prompt[1:]), ("output", reply["output_ids"])):
                scored = reply["meta_info"][f"{side}_token_logprobs"][-len(tokens) :]
                assert scored == [[logprob(token), token, None] for token in tokens]
            return len(reply["output_ids"])

        with ThreadPoolExecutor(16) as pool:
            generated = sum(pool.map(ask, range(48)))
        assert len({request["sampling"]["seed"] for request in server.submitted(48)}) == 48
        for scrape in (Scrape(server) for _ in range(8)):
            assert scrape("generation_tokens_total") == generated
            assert scrape("http_responses_total", endpoint="/generate", status_code="200") == 48

        for asker, holder in ((server.process, follower), (follower, server.process)):
            reply = stream_on(connection_to(server, holder, stack), "wanted")
            other = connection_to(server, asker, stack)
            other.request("GET", "/get_load")
            assert b'"num_reqs":1' in other.getresponse().read()
            other.request("POST", "/abort_request", b'{"rid": "wanted"}')
            last = events_of(reply.read().decode())[-1]
            assert last["meta_info"]["finish_reason"]["type"] == "abort"

        # One that dies takes only its own requests along. The rest finish, and then the server.
        stream_on(connection_to(server, follower, stack), "lost")
        kept = stream_on(connection_to(server, server.process, stack), "kept")
        eventually(lambda: server.running() == 2)
        follower.kill()
        eventually(lambda: server.health() == 503)
        eventually(lambda: server.running() == 1)
        server.call("/abort_request", {"rid": "kept"})
        assert "error" not in events_of(kept.read().decode())[-1]
        assert server.process.wait(30) == 1
        assert "API process 1 was killed by signal 9" in server.log
        assert all(map(gone, children)) and "Traceback" not in server.log


def test_a_frozen_process_ends_the_server(tmp_path, tiny_model):
    with Server(tmp_path, tiny_model, "--api-processes", "2", "--watchdog-timeout", "2") as server:
        children = server.until_ready().process.children()
        next(each for each in children if "headrace.server.crew" in each.cmdline()).suspend()
        assert server.process.wait(30) == 1
        assert "API process 1 hung" in server.log and all(map(gone, children))


def test_a_second_server_cannot_join_the_shared_port():
    with ExitStack() as stack:
        listeners, _ = open_port(ServerArgs("model", port=0), 2)
        (port,) = {stack.enter_context(each).getsockname()[1] for each in listeners}
        with pytest.raises(LaunchError, match="--port"):
            open_port(ServerArgs("model", port=port), 2)


def test_a_pipe_keeps_order_without_waiting_and_tells_of_its_end():
    one, other = map(Pipe, pipe_ends())
    sent = [b"first", b"x" * 2**24, b"", *(b"%d" % n * n for n in range(300))]
    for message in sent:
        one.send(message)  # far more than the system holds, and nobody reads yet
    received = []
    while len(received) < len(sent):
        select.select([other], [], [], 10)
        received += other.receive()
    assert received == sent and not other.ended
    one.send(b"x" * 2**24)
    one.close()
    eventually(lambda: other.receive() == [] and other.ended)
    other.send(b"dropped")
    other.close()


def test_peers_pass_on_errors_and_notice_a_loss():
    def refuse():
        raise RequestError("no such session", field="id", status=404)

    async def talk():
        one, other = pipe_ends()
        first, second = Peers(0, {1: one}), Peers(1, {0: other})
        for peers in (first, second):
            peers.offer("add", lambda n, index=peers.index: n + index)
            peers.listen()
        second.offer("refuse", refuse)
        second.offer("hang", asyncio.Event().wait)
        assert await second.ask_all("add", n=10) == [10, 11]
        with pytest.raises(RequestError, match="no such session") as caught:
            await first.ask(1, "refuse")
        assert (caught.value.field, caught.value.status) == ("id", 404)
        hanging = asyncio.create_task(first.ask(1, "hang"))
        await first.ask(1, "add", n=0)
        asyncio.get_running_loop().remove_reader(other)
        second._pipes[0].close()
        with pytest.raises(PeerLost):
            await hanging
        assert await first.ask_all("add", n=10) == [10]

    asyncio.run(talk())
