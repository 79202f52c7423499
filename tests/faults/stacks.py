"""The two ways to run the service, as the faults see them."""

import sqlite3
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg

from tests.faults import processes
from tests.faults.aiming import PATIENCE, until
from tests.faults.processes import Command
from tests.faults.volume import Volume
from tests.support.forked import Forked
from tests.support.servers import Postgres, Servers
from tests.support.stack import clean_environment, free_port
from workers.runtime import embedded
from workers.runtime.periodic import ALIVE_FILE
from workers.runtime.processes import _SHORT_SLOTS

_SUSPECT_WAIT_SECONDS = 6
_SECONDS_TO_CATCH_A_TRANSACTION = 3
# The byte of SQLite's `-shm` file that a writer locks.
_WRITE_LOCK_BYTE = 120
_DATA_FILES = ("slackwater.db", "wake-ups.db", "redis.log", "lock", ALIVE_FILE)


class Stack:
    """Its commands are restarted when they are killed."""

    def __init__(self, folder, engines, complain):
        self.folder = folder
        self.volume = Volume(folder / "volume")
        self.commands = []
        self._engines, self._complain = engines, complain
        self._lock, self._stopping = threading.Lock(), threading.Event()

    @contextmanager
    def running(self):
        with self.volume, self._prepared():
            keeper = threading.Thread(target=self._keep_running, daemon=True)
            keeper.start()
            try:
                self._wait_until_up()
                yield self
            finally:
                self._stopping.set()
                keeper.join()
                self.kill(self.commands)

    def _wait_until_up(self):
        until(lambda: all(command.is_up for command in self.commands), "the service to start")

    def stop(self):
        self._wait_until_up()
        self._stopping.set()
        with self._lock:
            for command in self.commands:
                # uvicorn ends by raising the signal again.
                if (code := command.stop()) not in (0, -15):
                    self._complain(f"`{command.name}` stopped with code {code}")

    def kill(self, commands):
        """Returns their descendants."""
        with self._lock:
            return [process for command in commands for process in command.kill()]

    def _command(self, name, verb, port=None):
        def env():
            # As they are at each start, or a restart would bring back one that was replaced.
            backends = (f"{gpu.name}={gpu.url}" for gpu in self._engines if not gpu.replaced)
            # Commands with folders of their own have only Redis between them, as on two machines.
            folder = Path(self.env["SLACKWATER_DATA_DIR"], "" if verb == "serve" else name)
            return self.env | {
                "SLACKWATER_DATA_DIR": str(folder),
                "SLACKWATER_BACKEND": ",".join(backends),
                "SLACKWATER_SUSPECT_WAIT": str(_SUSPECT_WAIT_SECONDS),
            }

        words = [verb, "--port", port] if port else [verb]
        return Command(name, words, self.folder, env, port if verb == "api" else None)

    def _keep_running(self):
        while not self._stopping.wait(0.3):
            with self._lock:
                for command in self.commands:
                    if not self._stopping.is_set() and (code := command.keep_running()) is not None:
                        self._complain(f"`{command.name}` ended by itself, with code {code}")

    def operate(self, *words, unless=None):
        """Run an operator's command until it works, or says `unless`."""

        def works():
            with tempfile.NamedTemporaryFile("r") as log:
                command = Forked(words, cwd=self.folder, env=self.env, log=log.name)
                return command.wait(PATIENCE) == 0 or (unless and unless in log.read())

        until(works, f"`{' '.join(words)}` to work", every=3)

    def children(self):
        return [child for command in self.commands for child in command.children()]

    def processes(self):
        return [command.process for command in self.commands] + self.children()

    def slots(self):
        """The processes in which Celery runs tasks."""
        return [slot for child in self.children() for slot in processes.children(child)]

    def may_lack_a_slot(self):
        """Whether so many are frozen that none may be left to take a step over."""
        return sum(map(processes.is_frozen, self.slots())) >= _SHORT_SLOTS

    def reconcilers(self):
        """The children that have started, and are neither a worker, the broker nor the API."""
        children = self.children()
        apis = processes.with_connection(children, local={urlsplit(url).port for url in self.urls})
        found = []
        for child in children:
            with suppress(psutil.Error):
                is_other = child in apis or processes.children(child) or processes.is_redis(child)
                if not is_other and time.time() - child.create_time() > 5:
                    found.append(child)
        return found

    def freeze_in_transaction(self, process):
        """Whether it was caught holding a write lock. If not, it runs on."""
        with self.connected() as ask:
            deadline = time.monotonic() + _SECONDS_TO_CATCH_A_TRANSACTION
            while time.monotonic() < deadline:
                # Transactions are too short and too rare to be hit by freezing at random.
                if self._holds_write_lock(process, ask):
                    processes.freeze([process])
                    if self._holds_write_lock(process, ask):
                        return True
                    processes.wake([process])
                time.sleep(0.0002)
        return False

    def ask(self, query):
        with self.connected() as ask:
            return ask(query)

    @contextmanager
    def connected(self):
        """Gives a function from SQL to rows, or to None while the database does not answer."""
        connection = None

        def ask(query):
            nonlocal connection
            with suppress(sqlite3.OperationalError, psycopg.OperationalError):
                connection = connection or self._connect()
                with closing(connection.execute(query)) as cursor:
                    return cursor.fetchall() if cursor.description else []

        try:
            yield ask
        finally:
            # An open connection would spare SQLite its recovery after a crash.
            if connection:
                connection.close()


class Embedded(Stack):
    """`slackwater serve`, with all of its data on the small volume."""

    @property
    def _data(self):
        return self.volume.path / "data"

    @contextmanager
    def _prepared(self):
        port = free_port()
        self.env = clean_environment(SLACKWATER_DATA_DIR=str(self._data))
        self.urls, self.redis_url = [f"http://127.0.0.1:{port}"], embedded.redis_url(self._data)
        self.commands = [self._command("serve", "serve", port)]
        yield

    def kill_api(self, process):
        processes.kill([process])

    def kill_worker_of(self, slot):
        workers = [child for child in self.children() if slot in processes.children(child)]
        family = [child for worker in workers for child in processes.children(worker)]
        processes.kill(workers)
        return family

    def restart_redis(self, random):
        processes.kill(
            until(lambda: list(filter(processes.is_redis, self.children())), "the broker")
        )
        yield

    def recover_from_full_volume(self):
        pass

    def is_stalled_by(self, sleepers):
        """SQLite has one writer, and nothing can take the lock from it."""
        return any(self._holds_write_lock(process, None) for process in sleepers)

    def stored(self):
        paths = (path.relative_to(self._data) for path in self._data.rglob("*"))
        return [
            str(path)
            for path in paths
            if not (len(path.parts) <= 2 if path.parts[0] == "store" else _is_data_file(path))
        ]

    def _connect(self):
        uri = f"{(self._data / 'slackwater.db').as_uri()}?mode=rw"
        return sqlite3.connect(uri, uri=True, timeout=1, isolation_level=None)

    def _holds_write_lock(self, process, _):
        locks = (line.split()[-5:] for line in Path("/proc/locks").read_text().splitlines())
        return any(
            (kind, pid) == ("WRITE", str(process.pid)) and first == str(_WRITE_LOCK_BYTE)
            for kind, pid, _, first, _ in locks
        )


class ScaledOut(Stack):
    """Two APIs and two workers on PostgreSQL, Redis and S3. PostgreSQL has the small volume."""

    @contextmanager
    def _prepared(self):
        with Servers(Postgres(self.volume.path / "postgres")) as self._servers:
            state = self._servers.new_state()
            self.env = clean_environment(SLACKWATER_DATA_DIR=str(self.folder / "data"), **state)
            self.redis_url = state["SLACKWATER_REDIS_URL"]
            self.operate("migrate")
            ports = [free_port(), free_port()]
            self.urls = [f"http://127.0.0.1:{port}" for port in ports]
            for number, port in enumerate(ports, 1):
                self.commands.append(self._command(f"api{number}", "api", port))
                self.commands.append(self._command(f"worker{number}", "worker"))
            yield

    def kill_api(self, process):
        self.kill([command for command in self.commands if command.process == process])

    def kill_worker_of(self, slot):
        return self.kill(
            [cmd for cmd in self.commands if slot in processes.children(cmd.process, True)]
        )

    def restart_redis(self, random):
        yield from _restart(self._servers.redis, random)

    def restart_postgres(self, random):
        yield from _restart(self._servers.postgres, random)

    def restart_store(self, random):
        yield from _restart(self._servers.s3, random)

    def recover_from_full_volume(self):
        """PostgreSQL shuts down if there is no room for its log."""
        time.sleep(1)
        if self.ask("SELECT 1") is None:
            self._servers.postgres.kill()
            self._servers.postgres.start()

    def is_stalled_by(self, sleepers):
        return False

    def stored(self):
        paths = (self.folder / "data").glob("*/**/*")
        scratch = [str(path) for path in paths if path.name != ALIVE_FILE and not path.is_socket()]
        return scratch + self._servers.s3.keys(self.env["SLACKWATER_STORAGE_URL"])

    def _connect(self):
        url = self.env["SLACKWATER_DATABASE_URL"]
        return psycopg.connect(
            url, autocommit=True, connect_timeout=5, options="-c lock_timeout=1s"
        )

    def _holds_write_lock(self, process, ask):
        locking = ask(
            "SELECT client_port FROM pg_stat_activity "
            "WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL"
        )
        ports = {port for (port,) in locking or ()}
        return bool(ports and processes.with_connection([process], local=ports))


def _restart(server, random):
    end = random.choice([server.stop, server.kill])
    end()
    yield f"by {end.__name__}"
    time.sleep(random.uniform(0, 4))
    server.start()


def _is_data_file(path):
    name = path.name.removesuffix("-wal").removesuffix("-shm").removesuffix("-journal")
    return name in _DATA_FILES or path.suffix == ".sock"


STACKS = {"embedded": Embedded, "scaled-out": ScaledOut}
