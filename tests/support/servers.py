"""PostgreSQL, Redis and an S3 server on free loopback ports. `scripts/install-servers` gets them.

with Servers() as servers, Stack(folder, engine.url, env=servers.new_state()) as stack:
    servers.redis.kill()
    servers.redis.start()        # the same port and data
"""

import itertools
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import obstore
import psycopg
import pytest
import redis
from obstore.store import S3Store

from tests.support.stack import (
    clean_environment,
    descendants,
    free_port,
    is_running,
    spawn,
    wait_until,
)


def find_program(name):
    """On PATH, or where Debian or `scripts/install-servers` puts it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    places = [*debian, *os.get_exec_path(), cache / "slackwater/servers/bin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, places)))
    return found or pytest.fail(f"{name} is missing: run scripts/install-servers", pytrace=False)


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self, folder=None):
        """Without a folder it makes one, and removes it on leaving."""
        self._scratch = Path(tempfile.mkdtemp(prefix="slackwater-"))
        self._scratch.chmod(0o755)
        self.folder = Path(folder or self._scratch / "data")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.process = None
        self._as_user = []

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._scratch)

    def start(self):
        with (self._scratch / "log").open("ab") as log:
            self.process = spawn(
                self._command(),
                as_user=self._as_user,
                cwd=self._scratch,
                env=clean_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_ready, 90, self.log)
        return self

    def stop(self):
        self._end(self.stop_signal)

    def kill(self):
        self._end(signal.SIGKILL)

    def log(self):
        return (self._scratch / "log").read_text(errors="replace")[-8000:]

    def _end(self, number):
        if self.process is None or self.process.poll() is not None:
            return
        children = descendants(self.process.pid)
        self.process.send_signal(number)
        if number == signal.SIGKILL:
            for pid in children:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        self.process.wait(60)
        wait_until(lambda: not any(map(is_running, children)))

    def _is_ready(self):
        assert self.process.poll() is None, self.log()
        try:
            self._ask()
        except (OSError, psycopg.Error, redis.RedisError, obstore.exceptions.BaseError):
            return False
        return True


class Postgres(Server):
    """Under root it runs as `nobody`, who must be able to reach a folder that is given."""

    stop_signal = signal.SIGINT

    def __init__(self, folder=None, *, fsync=False, user="slackwater", password=None):
        super().__init__(folder)
        self._fsync = fsync
        self._numbers = itertools.count()
        self._user, self._password = user, password or secrets.token_hex(16)
        (self._scratch / "password").write_text(self._password)
        (self._scratch / "password").chmod(0o600)
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            for path in (self.folder, self._scratch / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
            self._as_user = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]

    def url(self, database="postgres"):
        password = quote(self._password, safe="")
        return f"postgresql://{self._user}:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, template="template1"):
        """Returns its URL."""
        name = f"test{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True, connect_timeout=30) as connection:
            connection.execute(statement)

    def _ask(self):
        self.execute("SELECT 1")

    def _command(self):
        if not (self.folder / "PG_VERSION").exists():
            create = [find_program("initdb"), self.folder, f"--username={self._user}", "--no-sync"]
            create += ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8"]
            create = ["setpriv", *self._as_user, "--", *create, "--locale=C.UTF-8"]
            done = subprocess.run(create, cwd=self._scratch, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        return [
            *(find_program("postgres"), "-D", self.folder, "-h", "127.0.0.1", "-p", self.port),
            *("-k", "", "-c", f"fsync={self._fsync}"),
        ]


class Redis(Server):
    _DATABASES = 1024

    def __init__(self, folder=None, flags=()):
        super().__init__(folder)
        self._numbers = itertools.cycle(range(self._DATABASES))
        self._flags = flags

    def url(self, number=0):
        return f"redis://127.0.0.1:{self.port}/{number}"

    def new_database(self):
        return self.url(next(self._numbers))

    def flush(self):
        with redis.Redis.from_url(self.url()) as client:
            client.flushall()

    def _ask(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def _command(self):
        return [
            *(find_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port),
            *("--dir", self.folder, "--save", "", "--databases", self._DATABASES),
            *self._flags,
        ]


class S3(Server):
    """SeaweedFS."""

    stop_signal = signal.SIGKILL
    BUCKET = "slackwater"

    def __init__(self, folder=None):
        super().__init__(folder)
        self._numbers = itertools.count()
        # Without credentials, a client would ask a cloud's metadata address for some.
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }
        names = ("master.port", "volume.port", "filer.port")
        self._ports = {name: free_port() for name in names}
        self._ports |= {f"{name}.grpc": free_port() for name in (*names, "s3.port")}

    def new_folder(self):
        return f"s3://{self.BUCKET}/test{next(self._numbers)}"

    def store(self, url):
        return S3Store.from_url(
            url,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
            retry_config={
                "max_retries": 0,
                "retry_timeout": timedelta(seconds=5),
                "backoff": {"init_backoff": timedelta(0), "max_backoff": timedelta(0), "base": 2},
            },
        )

    def keys(self, url):
        return [entry["path"] for page in obstore.list(self.store(url)) for entry in page]

    def _ask(self):
        # The first write makes the bucket. The next waits, some 15 s, for its volumes.
        for number in range(3):
            obstore.put(self.store(f"s3://{self.BUCKET}"), f"ready/{number}", b"yes")

    def __exit__(self, *_):
        super().__exit__()
        # No flag moves these.
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def _command(self):
        key = {
            "accessKey": self.env["AWS_ACCESS_KEY_ID"],
            "secretKey": self.env["AWS_SECRET_ACCESS_KEY"],
        }
        identity = {"name": "test", "credentials": [key], "actions": ["Admin"]}
        (self._scratch / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "false",
            "master.volumeSizeLimitMB": 2048,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": self._scratch / "filer.sock",
            "s3": "true",
            "s3.ip.bind": "127.0.0.1",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "s3.localSocket": self._scratch / "s3.sock",
            "s3.config": self._scratch / "s3.json",
            **self._ports,
        }
        return [find_program("weed"), "server", *(f"-{k}={v}" for k, v in flags.items())]


class Servers:
    """All three. Give it any that is to have a folder or setting of its own."""

    def __init__(self, postgres=None, redis=None, s3=None):
        self.postgres, self.redis, self.s3 = postgres or Postgres(), redis or Redis(), s3 or S3()

    def __enter__(self):
        servers = (self.postgres, self.redis, self.s3)
        with ExitStack() as running:
            for server in servers:
                running.push(server)
            with ThreadPoolExecutor() as pool:
                list(pool.map(Server.start, servers))
            self._running = running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def new_state(self, template="template1"):
        """The variables for a service with an empty database, broker and file store."""
        return {
            "SLACKWATER_DATABASE_URL": self.postgres.new_database(template),
            "SLACKWATER_REDIS_URL": self.redis.new_database(),
            "SLACKWATER_STORAGE_URL": self.s3.new_folder(),
            **self.s3.env,
        }


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Servers(Postgres(fsync=True)) as servers:
        sys.exit(subprocess.call(sys.argv[1:], env=clean_environment(**servers.new_state())))
