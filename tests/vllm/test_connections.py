"""The client against a server that sends exactly these bytes."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure, FailureKind

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b'Content-Length: 7\r\n\r\n{"a":1}'
CHUNKED = OK + b'Transfer-Encoding: chunked\r\n\r\n3\r\n{"a\r\n4\r\n":1}\r\n0\r\n\r\n'


@asynccontextmanager
async def talking_to(reply, *, hang_up=False, key=None, path=""):
    """Gives the client, and for each connection the heads of its requests."""
    connections = []

    async def serve(reader, writer):
        connections.append(heads := [])
        try:
            while not (hang_up and heads):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                await reader.readline()
                for byte in reply:
                    writer.write(bytes([byte]))
                    await asyncio.sleep(0)
        except (asyncio.IncompleteReadError, ConnectionError):
            heads.append(None)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{path}"
        async with Client(url, key) as client:
            yield client, connections


async def ask(client):
    return await client._ask("/v1/x", {})


@pytest.mark.parametrize("reply", [SIZED, CHUNKED, b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED])
async def test_a_connection_is_used_again(reply):
    async with talking_to(reply) as (client, connections):
        assert [await ask(client) for _ in range(3)] == [{"a": 1}] * 3
        assert len(connections) == 1


@pytest.mark.parametrize(
    "reply",
    [OK + b'\r\n{"a":1}', SIZED.replace(OK, OK + b"Connection: close\r\n")],
    ids=["ended by closing", "told to close"],
)
async def test_a_server_may_close_after_each_reply(reply):
    async with talking_to(reply, hang_up=True) as (client, connections):
        assert [await ask(client) for _ in range(2)] == [{"a": 1}] * 2
        assert len(connections) == 2


@pytest.mark.parametrize("reply", [b"", OK, SIZED[:-1], CHUNKED[:-5], b"SSH-2.0-OpenSSH\r\n"])
async def test_a_reply_that_is_cut_or_not_http_is_a_fault(reply):
    async with talking_to(reply, hang_up=True) as (client, _):
        with pytest.raises(Failure) as raised:
            await ask(client)
    assert raised.value.kind is FailureKind.FAULT


async def test_a_reply_to_no_request_never_answers_the_next():
    async with talking_to(SIZED + SIZED.replace(b"1}", b"2}")) as (client, connections):
        assert await ask(client) == {"a": 1}
        while connections[0][-1] is not None:
            await asyncio.sleep(0.01)
        assert await ask(client) == {"a": 1}


async def test_cancelling_hangs_up():
    async with talking_to(SIZED[:-1]) as (client, connections):
        asking = asyncio.create_task(ask(client))
        while not (connections and connections[0]):
            await asyncio.sleep(0.01)
        asking.cancel()
        while connections[0][-1] is not None:
            await asyncio.sleep(0.01)
        assert len(connections[0]) == 2


async def test_a_reply_that_turns_into_nonsense_is_a_fault_though_the_server_stays():
    async with talking_to(CHUNKED[:-5] + b"nonsense\r\n") as (client, _):
        with pytest.raises(Failure) as raised:
            await ask(client)
    assert raised.value.kind is FailureKind.FAULT


@pytest.mark.parametrize("padding", [0, 100_000])
async def test_an_error_that_comes_with_the_end_of_a_cut_stream_is_what_is_reported(padding):
    event = b'data: {"error": {"code": 503, "message": "Full."}}' + b" " * padding + b"\n"

    async def serve(reader, writer):
        await reader.readuntil(b"}\n")
        writer.write(OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n?" % (len(event), event))
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    async with server, Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client:
        with pytest.raises(Failure) as raised:
            await client.stream("/v1/x", {}, None, {}, print)
    assert (raised.value.status, raised.value.message) == (503, "Full.")


async def test_a_connection_that_the_server_closed_while_idle_is_not_used():
    async with talking_to(SIZED, hang_up=True) as (client, connections):
        assert await ask(client) == {"a": 1}
        await asyncio.sleep(0.05)
        assert await ask(client) == {"a": 1}
        assert len(connections) == 2


async def test_cancelling_does_not_send_the_rest_of_a_large_request():
    size, accepted = 32 * 1024**2, asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    async with server, Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client:
        asking = asyncio.create_task(client.answer("/v1/x", {"a": "x" * size}, None, {}))
        reader, writer = await accepted.get()
        await reader.readuntil(b"xxx")
        asking.cancel()
        received = await reader.read()
        writer.close()
    assert len(received) < size / 2


async def test_a_request_has_the_servers_prefix_and_key():
    async with talking_to(SIZED, key="secret", path="/team a") as (client, connections):
        await ask(client)
        first, *headers = connections[0][0].decode().split("\r\n")
        assert first == "POST /team%20a/v1/x HTTP/1.1"
        host = client.url.split("/")[2]
        assert {f"Host: {host}", "Authorization: Bearer secret"} <= set(headers)


async def test_a_key_of_several_lines_is_never_sent():
    async with talking_to(SIZED, key="one\r\nX-Vllm-Priority: 0") as (client, connections):
        with pytest.raises(Failure) as raised:
            await ask(client)
    assert (raised.value.status, connections) == (401, [])
