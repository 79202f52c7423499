"""Keeps the service's processes running, and ends them together.

Each is a fork of the supervisor. They share the code that it has imported, so the stack starts
at once and takes little memory, and a user's own `app` package never comes into it.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Enough for a dispatcher to commit and release. Whatever is cut off is recovered at the next start.
_GRACE_SECONDS = 3.0
# A program that fails as it starts is tried no more often than this.
_RESTART_SECONDS = 3.0
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Program:
    name: str
    run: Callable[[], None]
    """Blocks until SIGTERM."""
    stops_last: bool = False


class Child:
    """A program's process. It leads a process group, and on Linux it dies with its parent."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.started_at = time.monotonic()
        self.process: BaseProcess = multiprocessing.get_context("fork").Process(
            target=self._main, args=(os.getpid(),), name=program.name
        )
        # Held back until the child has dropped the parent's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _main(self, parent: int) -> None:
        # Out of reach of the terminal's Ctrl-C, so that the programs can be stopped in order.
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if os.getppid() != parent:
            return
        try:
            self.program.run()
        except Exception:
            # Python's own report would bypass the log's format, and could quote a prompt.
            log.exception("The %s failed", self.program.name)
            sys.exit(1)

    def kill(self) -> None:
        """With whatever it has started."""
        self.process.kill()
        if self.process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def stop(children: Sequence[Child], grace_s: float) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + grace_s
    # Not `join`, which would wait for grandchildren too: they inherit the pipe that it watches.
    while time.monotonic() < deadline and any(child.process.is_alive() for child in children):
        time.sleep(0.02)
    for child in children:
        child.kill()


def stop_requested() -> Callable[[], bool]:
    """Catch the signals that ask this process to stop."""
    caught: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: caught.append(number))
    return lambda: bool(caught)


def supervise(programs: Sequence[Program]) -> None:
    """Run until SIGINT or SIGTERM. It forks, so no thread or SQL connection may be open."""
    stopping = stop_requested()
    # Or each child's collector would touch, and so copy, every page that it shares.
    gc.freeze()
    children: list[Child] = []
    try:
        children += map(Child, programs)
        while not stopping():
            for index, child in enumerate(children):
                code, age_s = child.process.exitcode, time.monotonic() - child.started_at
                if code is not None and age_s > _RESTART_SECONDS:
                    child.kill()
                    name = child.program.name
                    log.error("The %s ended with code %s, and is being restarted", name, code)
                    children[index] = Child(child.program)
            # Not a wait on their sentinels: the broker's closes at its `exec`, as if it had died.
            time.sleep(0.2)
    finally:
        stop([child for child in children if not child.program.stops_last], _GRACE_SECONDS)
        stop([child for child in children if child.program.stops_last], 0.3)
