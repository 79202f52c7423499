"""A line that crashes the engine, and crashes that no line has caused."""

import time
from contextlib import ExitStack, contextmanager

import pytest
from click.testing import CliRunner

from app.backends.status import BackendStatus
from app.fleet import registry
from app.ledger import leases, ledger, suspects
from app.ledger.outcomes import Answer
from app.ledger.suspects import AT_ONCE, Incident
from bench.engine import H100
from tests.support.dispatching import Rig, chats, is_line, said
from tests.support.engine import SimEngine, error
from tests.support.ledger import seed_batch
from tests.support.policy import remove_backend
from tests.support.stack import wait_until
from workers.cli import controls as commands

ROUTE = "/slackwater/v1/suspects"
UP = BackendStatus(True, "no_work", "")
DOWN = BackendStatus(False, "backend_down", "")


@contextmanager
def replicas(services, count):
    with ExitStack() as stack:
        engines = [stack.enter_context(SimEngine()) for _ in range(count)]
        yield [stack.enter_context(Rig(services, e, f"r{n}")) for n, e in enumerate(engines)]


def waiting(http, batch_id):
    return http.get(f"/v1/batches/{batch_id}").json()["slackwater"]["waiting"]["code"]


@pytest.mark.parametrize("death", ["connection breaks", "a proxy's 503"])
def test_one_such_line_harms_one_of_four_replicas(services, http, caplog, death):
    crashes = []

    def poison(rig):
        def intercept(seen):
            if is_line(seen) and said(seen) == "line 7":
                crashes.append(rig)
                rig.engine.dead = True
                if death == "connection breaks":
                    return rig.engine.crash()
                return error(503, "upstream connect error")
            return None

        return intercept

    def restart_the_dead():
        for rig in rigs:
            if rig.engine.dead and rig.status["reason"] == "backend_down":
                rig.engine.stop()
                rig.engine.dead = False
                rig.engine.start()

    def is_held():
        restart_the_dead()
        suspects.review(services.db, 600)
        return rigs[0].batch(batch_id).held_at

    with replicas(services, 4 if death == "connection breaks" else 2) as rigs:
        bodies = chats(40)
        batch_id = rigs[0].seed(bodies)
        for rig in rigs:
            rig.engine.intercept = poison(rig)
            rig.start(crash_window_s=5, idle_exit_s=600)
        wait_until(is_held)
        harmed = crashes[0]
        assert crashes == [harmed, harmed]
        assert waiting(http, batch_id) == "crash_hold"
        assert f"{batch_id} is held" in caplog.text

        [held] = http.get(ROUTE).json()["data"]
        accused = {line["custom_id"] for line in held["accused"]}
        assert "r7" in accused and len(accused) <= AT_ONCE
        assert held["backends"] == [harmed.name]
        assert not http.post(f"{ROUTE}/{batch_id}/fail").json()["held"]
        wait_until(lambda: restart_the_dead() or not harmed.batch(batch_id).unfinished)

    lines = harmed.lines(batch_id)
    failed = {line["custom_id"]: line["error"]["code"] for line in lines if line["error"]}
    assert failed == dict.fromkeys(accused, "engine_crash")
    assert len(lines) == len(bodies) and len(crashes) == 2
    assert http.get(ROUTE).json()["data"] == []


def test_an_ordinary_restart_holds_nothing(services):
    with SimEngine(H100, slowness=10) as engine, Rig(services, engine) as rig:
        bodies = chats(AT_ONCE + 2, max_tokens=1000, ignore_eos=True)
        batch_id = rig.seed(bodies)
        rig.start(crash_window_s=5)
        rig.until(lambda: len(rig.open) == AT_ONCE + 2)
        engine.stop()
        rig.until(lambda: rig.batch(batch_id).suspects == AT_ONCE + 2)
        engine.start()
        rig.until(lambda: len(rig.open) >= AT_ONCE and rig.status["reason"] != "backend_down")
        assert len(rig.open) == AT_ONCE
        engine.slowness = 0
        lines = rig.finish(batch_id)
        assert [line["response"]["status_code"] for line in lines] == [200] * len(bodies)
        assert (rig.batch(batch_id).suspects, rig.batch(batch_id).held_at) == (0, None)


def test_an_error_from_an_engine_that_lives_makes_no_suspect(rig, monkeypatch):
    noted = []
    monkeypatch.setattr(suspects, "note", lambda *arguments: noted.append(arguments))
    rig.engine.intercept = lambda seen: error(500, "boom") if said(seen) == "line 0" else None
    assert [line["response"]["status_code"] for line in rig.run(chats(2))] == [500, 200]
    assert noted == []


def test_a_restart_too_quick_for_any_check_is_still_a_crash(rig):
    def restart_unseen(seen):
        if is_line(seen):
            rig.engine.live.started_at = time.time()
            return error(500, "boom")
        return None

    rig.engine.intercept = restart_unseen
    batch_id = rig.seed(chats(1))
    rig.start(crash_window_s=60)
    rig.running.result(60)
    assert rig.batch(batch_id).held_at and len(rig.sent) == 2


class Books:
    """Two backends and a batch of ten, in the ledger alone."""

    def __init__(self, services):
        self.services = services
        self.batch = seed_batch(services, [{"model": "m"}] * 10)
        self.leases = {}
        for name in "ab":
            registry.register(services.db, f"{name}=http://{name}.invalid")
            self.leases[name] = leases.acquire(services.db, name, 600)
            self.report(name, UP)

    def report(self, name, status):
        leases.renew(self.services.db, self.leases[name], status=status, models={"m": {}})

    def claim(self, name, limit=10, places=AT_ONCE):
        batches = ledger.open_batches(self.services.db, name, ["m"])
        lease = self.leases[name]
        return ledger.claim(self.services, lease, batches[0], limit, places) if batches else []

    def befall(self, name, claims, incident=Incident.CRASH):
        returned = [ledger.Returned(claim, incident=incident) for claim in claims]
        ledger.commit(self.services, self.leases[name], returned=returned)

    def finish(self, name, claims):
        finished = [ledger.Finished(claim, Answer(200, {}, "")) for claim in claims]
        ledger.commit(self.services, self.leases[name], finished)


@pytest.fixture
def books(services):
    return Books(services)


def positions(claims):
    return [claim.position for claim in claims]


@pytest.mark.both_stacks
def test_suspects_are_claimed_by_their_backend_alone_a_few_at_a_time(books, http):
    books.befall("a", books.claim("a", 6))
    others = books.claim("b")
    assert positions(others) == [6, 7, 8, 9]
    books.finish("b", others)
    assert ledger.open_batches(books.services.db, "b", ["m"]) == []
    assert waiting(http, books.batch.id) == "suspects"
    first = books.claim("a")
    assert positions(first) == [0, 1, 2, 3]
    books.finish("a", first)
    assert positions(books.claim("a", places=1)) == [4]
    assert http.get(ROUTE).json()["data"][0]["suspects"] == 2


@pytest.mark.both_stacks
def test_released_suspects_run_alone_so_that_the_next_crash_names_one(books, http):
    books.befall("a", books.claim("a", 3))
    books.befall("a", books.claim("a", 3))
    assert books.claim("a") == books.claim("b") == []
    for _ in range(2):
        assert http.post(f"{ROUTE}/{books.batch.id}/release").json()["accused"] == []
    books.finish("b", books.claim("b"))
    books.finish("a", books.claim("a"))
    books.befall("a", books.claim("a"))
    [held] = http.get(ROUTE).json()["data"]
    assert held["accused"] == [{"index": 1, "custom_id": "r1", "backend": "a", "crashes": 3}]
    http.post(f"{ROUTE}/{books.batch.id}/fail")
    books.finish("a", books.claim("a"))
    batch = http.get(f"/v1/batches/{books.batch.id}").json()
    assert batch["status"] == "finalizing"
    assert batch["request_counts"] == {"total": 10, "completed": 9, "failed": 1}
    actions = [entry["action"] for entry in http.get("/slackwater/v1/audit").json()["data"]]
    assert actions == ["suspects.fail", "suspects.release", "suspects.release"]


def test_a_hang_makes_suspects_and_is_no_crash(books):
    for incident in (Incident.UNCLEAR, Incident.CRASH, Incident.UNCLEAR):
        books.befall("a", books.claim("a", 1), incident)
    assert positions(books.claim("b", 1)) == [1]
    assert positions(books.claim("a", 1)) == [0]


@pytest.mark.both_stacks
@pytest.mark.parametrize("fate", ["stays away", "is removed", "comes back"])
def test_another_backend_takes_them_only_when_theirs_is_lost(books, fate):
    db = books.services.db
    books.befall("a", books.claim("a"))
    books.report("a", DOWN)
    for _ in range(2):
        suspects.review(db, 600)
    assert books.claim("b") == []
    if fate == "is removed":
        remove_backend(db, "a")
    elif fate == "comes back":
        books.report("a", UP)
    suspects.review(db, 600 if fate == "is removed" else 0)
    assert positions(books.claim("b")) == ([] if fate == "comes back" else [0, 1, 2, 3])


def test_only_a_held_batch_has_suspects_to_fail(books, http):
    books.befall("a", books.claim("a"))
    refusal = http.post(f"{ROUTE}/{books.batch.id}/fail")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "not_held")
    assert http.post(f"{ROUTE}/batch_none/release").status_code == 404


def test_the_command_names_the_lines_and_fails_them(books, http, monkeypatch):
    monkeypatch.setattr(commands.Connection, "get", lambda _, path: http.get(path).json())
    monkeypatch.setattr(commands.Connection, "post", lambda _, path: http.post(path).json())
    for _ in range(2):
        books.befall("a", books.claim("a", 1))
    shown = CliRunner().invoke(commands.suspects).output
    assert "HELD" in shown and ["0", "r0", "a", "2"] in [row.split() for row in shown.splitlines()]
    assert CliRunner().invoke(commands.suspects, ["fail", books.batch.id]).exit_code == 0
    assert "No request" in CliRunner().invoke(commands.suspects).output
