"""A dispatcher's end of a link, calling an owner's over real HTTP."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from yarl import URL

from app.flex import links
from app.flex.links import Link, new_owner
from app.flex.messages import Events, Run, Withdraw
from app.flex.requests import QueueKey
from app.settings import Settings

RUN = Run(
    ticket=4,
    number=2**62,
    queue=QueueKey("t", "batch", "/v1/completions", "m"),
    attempts=0,
    stream=False,
    include_usage=False,
    headers={"X-Request-Id": "a"},
    payload=b"a secret prompt",
)


class Owner:
    """It keeps what crosses the wire. `tamper` changes each chunk on its way in."""

    def __init__(self, tamper=bytes):
        self.heard, self.wire, self.tamper = [], b"", tamper

    async def serve(self, request):
        async def incoming():
            async for chunk in request.content.iter_any():
                self.wire += chunk[:10_000]
                yield self.tamper(chunk)

        async def read():
            with suppress(OSError):
                await self.link.read(incoming(), self.heard.append)
            self.link.close()

        reading, response = asyncio.create_task(read()), web.StreamResponse()
        await response.prepare(request)
        async for chunk in self.link.outgoing():
            self.wire += chunk
            await response.write(chunk)
        await reading
        return response

    @asynccontextmanager
    async def calling(self):
        """Gives the dispatcher's end."""
        app = web.Application()
        app.router.add_post(links.PATH, self.serve)
        async with Server(app) as server:
            url = new_owner(Settings(port=server.port))
            self.link = Link(url, "owner")
            yield Link(url, "dispatcher")


async def send_and_close(owner, messages):
    heard = []

    def receive(message):
        heard.append(message)
        for each in messages:
            link.send(each)
        link.close()

    async with owner.calling() as link:
        owner.link.send(RUN)
        await link.call(receive)
    return heard


async def test_all_that_is_sent_before_closing_arrives_in_order():
    large = Events(ticket=2, offset=0, payload=b"\0\xff\n" * 12_000_000)
    sent, owner = [Withdraw(ticket=1), large, Events(ticket=3, offset=7, payload=b"")], Owner()
    assert await send_and_close(owner, sent) == [RUN]
    assert owner.heard == sent


async def test_neither_a_prompt_nor_an_answer_is_in_the_clear():
    sent, owner = [Events(ticket=4, offset=0, payload=b"a secret answer")], Owner()
    assert (await send_and_close(owner, sent), owner.heard) == ([RUN], sent)
    assert len(owner.wire) > 300 and b"secret" not in owner.wire


async def test_a_byte_that_is_changed_breaks_the_link():
    owner = Owner(lambda chunk: chunk[:-1] + bytes([chunk[-1] ^ 1]) if len(chunk) > 200 else chunk)
    await send_and_close(owner, [Events(ticket=4, offset=0, payload=b"x" * 200)])
    assert owner.heard == []


async def test_heartbeats_keep_an_idle_link_and_silence_breaks_it(monkeypatch):
    monkeypatch.setattr(links, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(links, "_SILENCE_SECONDS", 0.5)
    async with Owner().calling() as link:
        calling = asyncio.create_task(link.call(print))
        assert (await asyncio.wait([calling], timeout=1))[1]
        link.close()
        await calling

    async def frozen():
        yield await anext(Link("http://a#b", "owner").outgoing())
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await Link("http://a#b", "dispatcher").read(frozen(), print)


async def test_the_error_for_an_owner_that_has_gone_does_not_quote_its_secret():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = new_owner(Settings(port=deaf.getsockname()[1]))
        with pytest.raises(ConnectionError) as raised:
            await Link(url, "dispatcher").call(print)
    assert URL(url).fragment not in repr(raised.value)


@pytest.mark.parametrize(
    ("settings", "own_address", "host"),
    [
        ({}, "10.1.2.3", "127.0.0.1"),
        ({"host": "[::1]"}, "10.1.2.3", "::1"),
        ({"host": "0.0.0.0"}, "10.1.2.3", "10.1.2.3"),
        ({"host": "::"}, "fd00::3", "fd00::3"),
        ({"host": "0.0.0.0"}, "127.0.1.1", "api-1"),
        ({"host": "0.0.0.0"}, None, "localhost"),
        ({"host": "0.0.0.0", "advertised_host": "api.test"}, "10.1.2.3", "api.test"),
    ],
)
def test_the_address_that_dispatchers_are_given(monkeypatch, settings, own_address, host):
    """Nothing is looked up or called."""

    def look_up(*_):
        if own_address is None:
            raise socket.gaierror
        return [(0, 0, 0, "", (own_address, 0))]

    monkeypatch.setattr(socket, "gethostname", lambda: "api-1")
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    url = URL(new_owner(Settings(port=8123, **settings)))
    assert (url.host, url.port) == (host, 8123)
