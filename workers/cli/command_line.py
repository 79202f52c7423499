"""Every user of a machine can read the command line of every process."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

_PASSWORD = re.compile(rb"://[^\0/:@]*:([^\0/]+)@|[?&](?:ssl_?)?password=([^\0&]+)")
# Of `arg_start` in proc_pid_stat(5), counted from the field after the program's name.
_START_FIELD = 45


def hide_passwords() -> None:
    """Overwrite those in URLs, as database clients do. Python has its own copy in `sys.argv`."""
    with suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_START_FIELD : _START_FIELD + 2])
        # A sandbox may give zeros.
        for found in _PASSWORD.finditer(ctypes.string_at(start, end - start) if start else b""):
            first, last = found.span(found.lastindex or 0)
            ctypes.memset(start + first, ord("*"), last - first)
