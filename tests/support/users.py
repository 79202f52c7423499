"""Acting as another user of this machine, which takes root."""

import os
import pwd
import socket
from contextlib import contextmanager

import pytest

NOBODY = pwd.getpwnam("nobody").pw_uid


def require_root():
    if os.geteuid() != 0:
        pytest.fail("This test acts as another user, so it needs root", pytrace=False)


@contextmanager
def as_nobody():
    """Every thread changes user, so keep the block short."""
    require_root()
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def socket_of_nobody(family=socket.AF_INET):
    with as_nobody():
        return socket.socket(family)
