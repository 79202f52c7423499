"""The link between the owner of flex requests and a dispatcher: one POST, whose two bodies stream.

The dispatcher calls the port that the owner serves its clients on, so neither opens another. It
finds the owner's URL in SQL, with a secret that shows each end to the other. Messages arrive in
order and none is lost, until the link breaks for good.
"""

import asyncio
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import count
from typing import Literal

import aiohttp
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from yarl import URL

from app.access.local import is_loopback
from app.flex.messages import Message, decode, encode
from app.settings import Settings

PATH = "/slackwater/flex-link"

# No socket can say that the other end is frozen.
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_LENGTH = struct.Struct("!I")


def new_owner(settings: Settings) -> str:
    """This process's URL. The fragment is its secret, which a call does not send."""
    host = (settings.advertised_host or settings.host).strip("[]")
    if host in ("", "0.0.0.0", "::"):
        host = _this_machine(socket.AF_INET6 if host == "::" else socket.AF_INET)
    url = URL.build(scheme="http", host=host, port=settings.port, path=PATH)
    return str(url.with_fragment(secrets.token_hex(_KEY_BYTES)))


def _this_machine(family: socket.AddressFamily) -> str:
    """A pod's name is known only to itself, and many a server takes its own for loopback."""
    name = socket.gethostname()
    with suppress(socket.gaierror):
        address = str(socket.getaddrinfo(name, None, family)[0][4][0])
        return name if is_loopback(address) else address
    return "localhost"


class Link:
    """One end. Send the other end `outgoing`, and `read` what it sends.

    Each begins with a new public key. Then come messages, each after its length, and both are
    encrypted under keys that exist only in the two ends' memory.
    """

    def __init__(self, owner: str, end: Literal["owner", "dispatcher"]) -> None:
        self._url, self._end = URL(owner), end
        self._private_key = X25519PrivateKey.generate()
        self._sending: _Cipher | None = None
        self._unsent: list[bytes] = []
        self._wake, self._closing = asyncio.Event(), False

    def send(self, message: Message) -> None:
        """Never waits. Messages that gather while some are on their way share the next write."""
        self._unsent.append(encode(message))
        self._wake.set()

    def close(self) -> None:
        """Have `outgoing` give what is left, and end."""
        self._closing = True
        self._wake.set()

    async def call(self, receive: Callable[[Message], None]) -> None:
        """Run the dispatcher's end until the link is closed. Raise `OSError` if it breaks."""
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    reply = await session.post(
                        self._url,
                        data=self.outgoing(),
                        allow_redirects=False,
                        raise_for_status=True,
                    )
                async with reply:
                    await self.read(reply.content.iter_any(), receive)
        except aiohttp.ClientError as error:
            # The library's own message could quote the URL, with its secret.
            raise ConnectionError(type(error).__name__) from None

    async def outgoing(self) -> AsyncIterator[bytes]:
        yield self._private_key.public_key().public_bytes_raw()
        last = False
        while not last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await self._wake.wait()
            self._wake.clear()
            last = self._closing
            if self._sending:
                # An empty message is the heartbeat.
                messages, self._unsent = self._unsent or [b""], []
                yield b"".join(map(self._sending.frame, messages))

    async def read(
        self, incoming: AsyncIterator[bytes], receive: Callable[[Message], None]
    ) -> None:
        """Return when the other end closes the link. Raise `OSError` if it breaks."""
        buffer = bytearray()

        async def take(size: int) -> bytes:
            while len(buffer) < size:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    buffer.extend(await anext(incoming))
            taken = bytes(buffer[:size])
            del buffer[:size]
            return taken

        with suppress(StopAsyncIteration):
            cipher = self._agree(await take(_KEY_BYTES))
            while True:
                # Only an end that has the secret can write a length, so no other takes memory.
                (size,) = _LENGTH.unpack(cipher.open(await take(_LENGTH.size + _TAG_BYTES)))
                if message := cipher.open(await take(size + _TAG_BYTES)):
                    receive(decode(message))

    def _agree(self, other_key: bytes) -> "_Cipher":
        """Return the cipher of what comes in."""
        try:
            shared = self._private_key.exchange(X25519PublicKey.from_public_bytes(other_key))
        except ValueError:
            raise ConnectionError("The other end gave no key") from None
        # Each direction has a key of its own, since both count their nonces from zero.
        self._sending = _Cipher(shared, self._url.fragment, sender=self._end)
        self._wake.set()
        other_end = "dispatcher" if self._end == "owner" else "owner"
        return _Cipher(shared, self._url.fragment, sender=other_end)


class _Cipher:
    """One direction of a link."""

    def __init__(self, shared: bytes, secret: str, sender: str) -> None:
        key = HKDF(SHA256(), _KEY_BYTES, salt=secret.encode(), info=sender.encode()).derive(shared)
        self._aead = AESGCM(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES) for number in count())

    def frame(self, message: bytes) -> bytes:
        pieces = _LENGTH.pack(len(message)), message
        return b"".join(self._aead.encrypt(next(self._nonces), piece, None) for piece in pieces)

    def open(self, sealed: bytes) -> bytes:
        try:
            return self._aead.decrypt(next(self._nonces), sealed, None)
        except InvalidTag:
            raise ConnectionError("The other end lacks the secret, or a byte was changed") from None
