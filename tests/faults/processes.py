"""Starting the service's commands, and finding one's way among the processes that they fork."""

import socket
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

from tests.support.forked import Forked

# No process id is used twice within this.
_PID_SECONDS = 20
# The reconciler, and a Celery worker for each queue.
_WORKER_CHILDREN = 3
_RESTART_SECONDS = 1.5


class Command:
    """One `slackwater` command, kept running as an init system would.

    `env` is a function. It is up once it listens on `port`, or else once it has its children.
    """

    def __init__(self, name, words, folder, env, port=None):
        self.name, self._words, self._port = name, words, port
        self._folder, self._env = folder, env
        self._forked = self.process = None
        self._may_start_at = 0.0
        self.is_up = False

    def keep_running(self):
        """Returns the exit code if it had been up, and has ended by itself."""
        if self._forked and self._forked.poll() is None:
            self.is_up = self.is_up or self._has_started()
            return None
        # It may refuse to start while its database is away.
        code = self._forked.returncode if self.is_up else None
        self.is_up = False
        if time.monotonic() >= self._may_start_at:
            self._may_start_at = time.monotonic() + _RESTART_SECONDS
            log = self._folder / f"{self.name}.log"
            self._forked = Forked(self._words, cwd=self._folder, env=self._env(), log=log)
            with suppress(psutil.NoSuchProcess):
                self.process = psutil.Process(self._forked.pid)
        return code

    def _has_started(self):
        return _listens(self._port) if self._port else len(self.children()) >= _WORKER_CHILDREN

    def children(self):
        return children(self.process) if self.process else []

    def kill(self):
        """`kill -9` of the command alone. Returns its descendants, which ought to follow it."""
        if self._forked is None or self._forked.poll() is not None:
            return []
        family = children(self.process, recursive=True)
        self.is_up = False
        kill([self.process])
        self._forked.wait(60)
        return family

    def stop(self):
        """Returns the exit code."""
        self.is_up = False
        self.process.terminate()
        return self._forked.wait(60)


def children(process, recursive=False):
    """psutil's own reads every process of the machine, which takes too long for aiming."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if _first_parent(pid, int(time.monotonic() / _PID_SECONDS)) == process.pid:
                found.append(psutil.Process(pid))
    found = [child for child in found if _parent(child) == process.pid]
    return found + [below for child in found if recursive for below in children(child, True)]


@lru_cache(4096)
def _first_parent(pid, _period):
    return psutil.Process(pid).ppid()


def _parent(process):
    with suppress(psutil.Error):
        return process.ppid()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_frozen(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def kill(processes):
    _each(processes, psutil.Process.kill)


def freeze(processes):
    """Returns once the signal has taken effect."""
    _each(processes, psutil.Process.suspend)
    deadline = time.monotonic() + 1
    for process in processes:
        while not is_frozen(process) and time.monotonic() < deadline:
            time.sleep(0.001)


def wake(processes):
    _each(processes, psutil.Process.resume)


def _each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def with_connection(processes, local=None, remote=None):
    """Those that have a TCP connection from one of the `local` ports, or to a `remote` one."""
    wanted = set()
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        _, here, there, *_, inode = line.split()[:10]
        here, there = int(here[-4:], 16), int(there[-4:], 16)
        if there and (here in (local or ()) or there in (remote or ())):
            wanted.add(f"socket:[{inode}]")
    return [
        process for process in processes if wanted and not wanted.isdisjoint(_open_files(process))
    ]


def _open_files(process):
    with suppress(OSError):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                yield str(descriptor.readlink())


def has_python_threads(process):
    """Besides its main one. Those of obstore's runtime stay for good, and do not count."""
    try:
        names = [comm.read_text() for comm in Path(f"/proc/{process.pid}/task").glob("*/comm")]
    except OSError:
        return False
    return sum(not name.startswith("tokio") for name in names) > 1


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_redis(process):
    with suppress(psutil.Error):
        return process.name() in ("redis-server", "valkey-server")


def started_in(folder):
    """What the commands of this run have started, even if it has lost its parent."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            # Each writes its errors to its command's log.
            if Path(f"/proc/{process.pid}/fd/2").readlink().parent == folder:
                found.append(process)
    return found
