"""Who is at the other end of a connection. Linux knows the owner of each socket on the machine."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

# See sock_diag(7). The request names one socket, and the reply's fields of interest are its state,
# its owner and its inode.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8xBB2xI2s2s16s16s4x8s")
_REPLY = struct.Struct("=4xH10xxB62xII")
_ANY_STATE, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_LISTENING = 10


class _End(NamedTuple):
    address: IPv4Address | IPv6Address
    port: int

    @classmethod
    def of(cls, name: tuple[Any, ...]) -> "_End":
        address = ip_address(name[0])
        return cls(getattr(address, "ipv4_mapped", None) or address, name[1])


@dataclass(frozen=True)
class Peer:
    """The client of a TCP connection. Both names are as the socket gives them, not a header."""

    name: tuple[Any, ...] | None
    server_name: tuple[Any, ...] | None

    @classmethod
    def of(cls, get_extra_info: Callable[[str], Any]) -> "Peer":
        """From that method of a transport, or of aiohttp's request."""
        return cls(get_extra_info("peername"), get_extra_info("sockname"))

    @property
    def host(self) -> str | None:
        return self.name[0] if self.name else None

    @cached_property
    def is_this_user(self) -> bool:
        """False too where that cannot be known."""
        if not (self.name and self.server_name):
            return False
        ends = _End.of(self.name), _End.of(self.server_name)
        for look_up in (_ask_kernel, _read_tables):
            with suppress(OSError):
                return look_up(*ends) == os.geteuid()
        return False


class _InProcess(Peer):
    is_this_user = True


IN_PROCESS: Peer = _InProcess(("127.0.0.1", 0), None)
"""For a call to the application that came over no connection."""


def _ask_kernel(client: _End, server: _End) -> int | None:
    if not hasattr(socket, "AF_NETLINK"):
        raise OSError("This is not Linux")
    family = socket.AF_INET if client.address.version == 4 else socket.AF_INET6
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, _ANY_STATE),
        *(client.port.to_bytes(2), server.port.to_bytes(2)),
        *(client.address.packed, server.address.packed, _NO_COOKIE),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, state, user, inode = _REPLY.unpack_from(reply.ljust(_REPLY.size))
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError("The kernel has no such socket, or no sock_diag for TCP")
    # Where the connection has gone, the kernel answers with any listener on the client's port.
    return None if state == _LISTENING else _owner(user, inode)


def _read_tables(client: _End, server: _End) -> int | None:
    """For sandboxes without sock_diag. It takes milliseconds, since it lists every socket."""
    for table in Path("/proc/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, local, remote, *_, user, _, inode = row.split()[:10]
            if (_listed_end(local), _listed_end(remote)) == (client, server):
                return _owner(int(user), int(inode))
    return None


def _listed_end(text: str) -> _End:
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return _End.of((struct.pack(f"={len(words)}I", *words), int(port, 16)))


def _owner(user: int, inode: int) -> int | None:
    """A socket that its program has closed has no inode, and may be listed as root's."""
    return user if inode else None
