"""A `slackwater` command as the fork of a process that has already imported the service.

Those imports are nine tenths of a start, and the tests start the service a hundred times.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading
from multiprocessing import connection

from slackwater._cli import main

_PR_SET_PDEATHSIG = 1
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.preloaded"])
# A start polls all other processes, and of two threads that poll one, the second reads code 255.
_polling = threading.Lock()


class Forked:
    """As much of `Popen` as the tests use. It leads a session, and dies with the tests."""

    def __init__(self, words, *, cwd, env, log):
        self._process = _context.Process(target=_run, args=([*map(str, words)], cwd, env, log))
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout):
        if self.poll() is None and not connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired("slackwater", timeout)
        return self.poll()


def _run(words, cwd, env, log):
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    for stream in (1, 2):
        os.dup2(output, stream)
    # One of these would keep the fork server, and so this process, alive after the tests.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    main(words, prog_name="slackwater")
