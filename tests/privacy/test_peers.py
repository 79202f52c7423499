"""The owner of a real loopback connection, by each way of looking it up."""

import socket
from contextlib import contextmanager

import pytest

from app.access import peers
from app.access.peers import Peer
from tests.support.users import socket_of_nobody

V4, V6 = socket.AF_INET, socket.AF_INET6


def unavailable(*_):
    raise OSError


@pytest.fixture(autouse=True, params=["_ask_kernel", "_read_tables"])
def one_way_only(request, monkeypatch):
    monkeypatch.setattr(peers, request.param, unavailable)


@contextmanager
def connected(client, listen_on="127.0.0.1", call="127.0.0.1"):
    family = V6 if ":" in listen_on else V4
    with client, socket.create_server((listen_on, 0), family=family) as listener:
        client.connect((call, listener.getsockname()[1]))
        with listener.accept()[0] as served:
            yield Peer(served.getpeername(), served.getsockname())


@pytest.mark.parametrize(
    ("family", "listen_on", "call"),
    [
        (V4, "127.0.0.1", "127.0.0.1"),
        (V4, "127.0.0.2", "127.0.0.2"),
        (V6, "::1", "::1"),
        (V6, "127.0.0.1", "::ffff:127.0.0.1"),
    ],
)
class TestFamilies:
    def test_our_own_connection_is_known(self, family, listen_on, call):
        with connected(socket.socket(family), listen_on, call) as peer:
            assert peer.is_this_user

    @pytest.mark.faults
    def test_another_users_is_not_ours(self, family, listen_on, call):
        with connected(socket_of_nobody(family), listen_on, call) as peer:
            assert not peer.is_this_user


def test_a_client_that_has_closed_its_socket_is_nobodys():
    with connected(client := socket.socket()) as peer:
        client.close()
        assert not peer.is_this_user


def test_our_listener_on_the_port_of_a_client_that_has_gone_proves_nothing():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert not Peer(ours.getsockname(), ("127.0.0.1", 1)).is_this_user


def test_nobody_is_trusted_where_no_owner_can_be_looked_up(monkeypatch):
    for way in ("_ask_kernel", "_read_tables"):
        monkeypatch.setattr(peers, way, unavailable)
    with connected(socket.socket()) as peer:
        assert not peer.is_this_user
