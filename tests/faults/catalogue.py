"""The faults. Each is a generator: it aims and strikes, yields what it hit, and then heals.

Aiming waits until there is something to hit, such as a request that is open or a batch that is
being finalized. So a fault that is counted has landed.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import redis

from app.backends.models import LEASE_SECONDS
from tests.faults import aiming, processes, proxy
from tests.faults.aiming import until
from workers.dispatch.timing import Timing


@dataclass(frozen=True)
class Fault:
    name: str
    inflict: Callable
    aims_at: str | None = None
    """Two faults never aim at the same things at once, but one may strike while another lasts."""
    uses: set[str] = field(default_factory=set)
    """Two faults that use the same thing never overlap at all."""
    only: str | None = None
    """The stack that has what it strikes, if both do not."""


def kill_api(run, random):
    """In the middle of an upload."""
    url = random.choice(run.service.urls)
    with aiming.api_in_an_upload(run, urlsplit(url).port) as api:
        run.service.kill_api(api)
    yield url


def kill_dispatcher(run, random):
    with aiming.dispatcher(run, random) as (process, engine):
        processes.kill([process])
    yield engine.name


def kill_worker(run, random):
    """One that runs a dispatcher, with all of its slots."""
    with aiming.dispatcher(run, random) as (process, engine):
        family = run.service.kill_worker_of(process)
    yield engine.name
    _none_outlives(family)


def kill_reconciler(run, random):
    processes.kill([random.choice(until(run.service.reconcilers, "a reconciler"))])
    yield


def kill_everything(run, random):
    until(run.engines.busy, "an open request")
    family = run.service.kill(run.service.commands)
    yield
    _none_outlives(family)


def kill_step(status, run, random):
    with aiming.step(run, random, status) as (batch_id, workers):
        processes.kill(workers)
    yield batch_id


def freeze_dispatcher(run, random, in_transaction=False):
    with aiming.dispatcher(run, random, in_transaction) as (process, engine):
        lease = f"backends WHERE name = '{engine.name}' AND lease_expires_at"
        yield from _outlast(run, lease, [process], engine.name)


def freeze_in_transaction(run, random):
    yield from freeze_dispatcher(run, random, in_transaction=True)


def freeze_step(status, run, random):
    with aiming.step(run, random, status) as (batch_id, workers):
        lease = f"batches WHERE id = '{batch_id}' AND lease_expires_at"
        yield from _outlast(run, lease, workers, batch_id, run.service.may_lack_a_slot)


def _outlast(run, lease, sleepers, what, excused=lambda: False):
    """Stay frozen until the lease has been taken away, and a successor has had time to get on."""
    lapses_by = time.time() + LEASE_SECONDS + 1
    yield what
    time.sleep(LEASE_SECONDS + 1)
    if not run.service.is_stalled_by(sleepers):
        kept = f"SELECT 1 FROM {lease} < {lapses_by}"
        until(lambda: run.service.ask(kept) == [] or excused(), f"{what} to lose its lease")
        time.sleep(3)


def _none_outlives(family):
    def orphans():
        return [process.pid for process in family if processes.is_alive(process)]

    until(lambda: not orphans(), lambda: f"the orphans {orphans()} to end", seconds=20)


def flush_redis(run, random):
    def flush():
        try:
            with redis.Redis.from_url(run.service.redis_url) as client:
                return client.flushall()
        except redis.ConnectionError:
            return False

    until(flush, "Redis")
    yield


def restart_redis(run, random):
    yield from run.service.restart_redis(random)


def restart_postgres(run, random):
    until(run.engines.busy, "an open request")
    yield from run.service.restart_postgres(random)


def restart_store(run, random):
    until(run.engines.busy, "an open request")
    yield from run.service.restart_store(random)


def kill_backend(run, random):
    yield from _stop_backend(run, random, random.uniform(3, 10))


def restart_backend(run, random):
    yield from _stop_backend(run, random, 0)


def _stop_backend(run, random, seconds):
    with aiming.busy_engine(run, random) as engine:
        engine.stop()
        yield engine.name
        time.sleep(seconds)
        engine.start()


def hang_engine(run, random):
    """The server still answers its other routes. It may last until the dispatcher gives up."""
    with aiming.busy_engine(run, random) as engine:
        engine.hang = True
        try:
            yield engine.name
            time.sleep(random.choice([5, Timing().hang_s + 5]))
        finally:
            engine.hang = False


def hang_backend(run, random):
    """The whole server, in the middle of its streams."""
    with aiming.busy_engine(run, random) as engine:
        over = engine.stall()
        try:
            yield engine.name
            time.sleep(random.uniform(3, 15))
        finally:
            over.set()


def replace_backend(run, random):
    """It dies for good, and an operator puts another in its place."""
    engine = random.choice(until(run.engines.busy, "an open request"))
    engine.in_trouble = engine.replaced = True
    engine.stop()
    successor = run.engines.add(engine.profile, engine.model)
    yield f"{engine.name} by {successor.name}"
    run.service.operate("backends", "add", f"{successor.name}={successor.url}")
    run.service.operate("backends", "remove", engine.name, unless="No backend is named")


def proxy_outage(run, random):
    status = random.choice(proxy.STATUSES)
    yield from _answer_all_with(run, random, proxy.outage(status), status)


def proxy_false_success(run, random):
    name, reply = random.choice(list(proxy.FALSE_SUCCESSES.items()))
    yield from _answer_all_with(run, random, reply, name)


def _answer_all_with(run, random, reply, what):
    with aiming.busy_engine(run, random) as engine:
        before = len(engine.requests)
        engine.answer_all_with(reply)
        try:
            until(lambda: len(engine.requests) > before or engine.replaced, "a request to meet it")
            yield f"{engine.name} gives {what}"
            time.sleep(random.uniform(2, 12))
        finally:
            engine.answer_all_with(None)


def fill_volume(run, random):
    until(run.engines.busy, "an open request")
    volume, end = run.service.volume, time.monotonic() + random.uniform(3, 8)
    try:
        volume.fill()
        # Small writes can still find room in pages that files already have.
        run.users.submit_bulk("in_progress")
        yield
        while time.monotonic() < end:
            time.sleep(0.2)
            volume.fill()
    finally:
        volume.free()
    run.service.recover_from_full_volume()


def cancel_in_progress(run, random):
    def cancel_a_running_one():
        running = aiming.running_batches(run)
        batch_id = running and random.choice(running)
        return batch_id and run.users.cancel(batch_id).is_success and batch_id

    yield until(cancel_a_running_one, "a batch with an open request")


def cancel_step(status, run, random):
    def landed():
        with aiming.step(run, random, status) as (batch_id, workers):
            # The worker may be frozen with the very lock that the cancel needs.
            timer = threading.Timer(2, processes.wake, [workers])
            timer.start()
            reply = run.users.cancel(batch_id)
            timer.cancel()
        if status == "finalizing":
            return "is finalizing" in reply.text and batch_id
        if status == "validating":
            return reply.is_success and not reply.json()["in_progress_at"] and batch_id
        return reply.json()["status"] == "cancelling" and batch_id

    yield until(
        landed, f"a cancel to arrive while a batch is {status}", seconds=2 * aiming.PATIENCE
    )


FAULTS = [
    Fault("kill_api", kill_api, uses={"commands"}),
    Fault("kill_reconciler", kill_reconciler),
    Fault("kill_dispatcher", kill_dispatcher, "dispatchers"),
    Fault("kill_worker", kill_worker, "dispatchers", {"commands"}),
    Fault("kill_ingest", partial(kill_step, "validating"), "steps"),
    Fault("kill_finalize", partial(kill_step, "finalizing"), "steps"),
    Fault("kill_everything", kill_everything, uses={"commands"}),
    Fault("freeze_dispatcher", freeze_dispatcher, "dispatchers"),
    # Its locks have to be freed without the help of a restart.
    Fault("freeze_in_transaction", freeze_in_transaction, "dispatchers", {"commands", "database"}),
    Fault("freeze_ingest", partial(freeze_step, "validating"), "steps"),
    Fault("freeze_finalize", partial(freeze_step, "cancelling"), "steps"),
    Fault("flush_redis", flush_redis, uses={"redis"}),
    Fault("restart_redis", restart_redis, uses={"redis"}),
    Fault("restart_postgres", restart_postgres, uses={"database"}, only="scaled-out"),
    Fault("restart_store", restart_store, uses={"store"}, only="scaled-out"),
    Fault("fill_volume", fill_volume, uses={"database"}),
    Fault("kill_backend", kill_backend, "backends"),
    Fault("restart_backend", restart_backend, "backends"),
    Fault("hang_engine", hang_engine, "backends"),
    Fault("hang_backend", hang_backend, "backends"),
    Fault("replace_backend", replace_backend, "backends"),
    Fault("proxy_outage", proxy_outage, "backends"),
    Fault("proxy_false_success", proxy_false_success, "backends"),
    Fault("cancel_validating", partial(cancel_step, "validating"), "steps"),
    Fault("cancel_in_progress", cancel_in_progress),
    Fault("cancel_finalizing", partial(cancel_step, "finalizing"), "steps"),
    Fault("cancel_cancelling", partial(cancel_step, "cancelling"), "steps"),
]
