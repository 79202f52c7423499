"""Catching a process in the act. It is frozen first, so that the moment cannot pass."""

import socket
import time
from contextlib import ExitStack, contextmanager

from tests.faults import processes

# Several leases, since faults overlap and each may have to be waited out.
PATIENCE = 150

_BULK_EVERY_SECONDS = 4
_HALF_AN_UPLOAD = (
    b"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9999999\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="half"\r\n\r\n'
) + b"{}\n" * 2_000_000


class Stuck(Exception):
    """Something that has to happen did not."""


def until(condition, what, seconds=PATIENCE, every=0.25):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Stuck(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(every)
    return value


@contextmanager
def busy_engine(run, random):
    engine = random.choice(until(run.engines.busy, "an open request"))
    engine.in_trouble = True
    yield engine
    engine.in_trouble = False


def running_batches(run):
    names = {f"job-{line.partition('.')[0]}" for line in run.engines.open_lines()}
    return [job.batch["id"] for job in run.users.jobs if job.name in names and job.batch]


@contextmanager
def api_in_an_upload(run, port):
    """The process that is storing a file whose other half will never come."""
    with ExitStack() as sockets:

        def begin():
            try:
                upload = socket.create_connection(("127.0.0.1", port), timeout=20)
                sockets.enter_context(upload).sendall(_HALF_AN_UPLOAD)
            except OSError:
                return None
            ours = {upload.getsockname()[1]}
            return processes.with_connection(run.service.processes(), remote=ours)

        yield until(begin, "an API to take an upload", every=1)[0]


@contextmanager
def dispatcher(run, random, in_transaction=False):
    """A frozen dispatcher with a request open, and its engine."""

    def catch():
        engines = run.engines.busy()
        random.shuffle(engines)
        for engine in engines:
            for process in processes.with_connection(run.service.slots(), remote={engine.port}):
                if not processes.is_frozen(process) and freeze(process):
                    return process, engine
        return None

    def freeze(process):
        if in_transaction:
            return run.service.freeze_in_transaction(process)
        processes.freeze([process])
        return True

    process, engine = until(catch, "a dispatcher with an open request")
    try:
        yield process, engine
    finally:
        processes.wake([process])


@contextmanager
def step(run, random, status):
    """A batch of this status that is being worked on, and the frozen workers of such steps."""
    leased = f"status = '{status}' AND lease_expires_at IS NOT NULL AND lease_failures = 0"
    look = f"SELECT id, lease_token FROM batches WHERE {leased}"

    def catch():
        with run.service.connected() as ask:
            # Their workers may be dead or frozen already.
            old = set(ask(look) or ())
            run.users.submit_bulk(status)
            deadline = time.monotonic() + _BULK_EVERY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(random.uniform(0.005, 0.03))
                for batch_id, _ in set(ask(look) or ()) - old:
                    if workers := pin_and_freeze(ask, batch_id):
                        return batch_id, workers
        return None

    def pin_and_freeze(ask, batch_id):
        """A step takes milliseconds, but cannot end while its row is locked."""
        lock = f"UPDATE batches SET id = id WHERE id = '{batch_id}' AND {leased} RETURNING id"
        ask("BEGIN")
        try:
            if not ask(lock):
                return None
            # Time for a step that has only just begun to start its thread.
            time.sleep(0.02)
            processes.freeze(workers := _in_a_step(run))
            return workers
        finally:
            ask("ROLLBACK")

    def ready():
        # Or bulk batches would pile up while the service is down.
        return run.users.bulk_waiting < 2 and catch()

    batch_id, workers = until(ready, f"a batch that is {status}")
    try:
        yield batch_id, workers
    finally:
        processes.wake(workers)


def _in_a_step(run):
    """A step has a thread that renews its lease. So has a dispatcher, which talks to an engine."""
    busy = list(filter(processes.has_python_threads, run.service.slots()))
    dispatchers = processes.with_connection(busy, remote=run.engines.ports)
    return [slot for slot in busy if slot not in dispatchers and not processes.is_frozen(slot)]
