import json

import pytest

from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.backends.weights import weights_id
from app.fleet import registry
from app.infra.broker import Broker, Task
from app.ledger import leases, ledger
from app.ledger.outcomes import Answer
from tests.support.engine import SimEngine
from tests.support.stack import jsonl
from workers.tasks.clean_up import clean_up
from workers.tasks.finalize import finalize
from workers.tasks.ingest import ingest
from workers.tasks.reconcile import Reconciler


class Rig:
    """The API in this process, with each worker's step taken when the test says so."""

    def __init__(self, services, http):
        self.services, self.http = services, http
        self.lease = self.engine = None

    def add_backend(self, *models, name="a"):
        url = self.engine.url if self.engine else f"http://{name}.invalid"
        backend = registry.register(self.services.db, f"{name}={url}")
        status = BackendStatus(True, "no_work", "idle")
        listed = {model: {} for model in models or ["test-model"]}
        save_idle(self.services.db, backend, status, models=listed)

    def upload(self, lines, headers=None, **form):
        content = lines if isinstance(lines, bytes) else jsonl(lines)
        data = {"purpose": "batch", **form}
        return self.http.post("/v1/files", files={"file": content}, data=data, headers=headers)

    def create(self, lines, **body):
        body["input_file_id"] = self.upload(lines).json()["id"]
        return self.http.post("/v1/batches", json=body).raise_for_status().json()["id"]

    def start(self, lines, **body):
        self.add_backend()
        batch_id = self.create(lines, **body)
        self.work()
        return batch_id

    def work(self):
        """Do every short task that the reconciler finds, as if the broker had lost them all."""
        steps = {Task.INGEST: ingest, Task.FINALIZE: finalize, Task.CLEAN_UP: clean_up}
        for _ in range(10):
            due = [wake for wake in Reconciler(self.services).reconcile() if wake[0] in steps]
            if not due:
                return
            for task, *arguments in due:
                steps[task](self.services, *arguments, lambda: False)
        raise AssertionError(f"still due: {due}")

    def claim(self, limit=1000):
        self.lease = self.lease or leases.acquire(self.services.db, "a", seconds=600)
        models = self.lease.backend.models
        batches = ledger.open_batches(self.services.db, self.lease.backend.name, models)
        return [
            c for batch in batches for c in ledger.claim(self.services, self.lease, batch, limit)
        ]

    def answer(self, claims, status=200, **body):
        body = body or {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}
        notes = {"weights": weights_id(self.engine.cards, "test-model")} if self.engine else {}
        done = [
            ledger.Finished(claim, Answer(status, body, "req", notes=notes)) for claim in claims
        ]
        ledger.commit(self.services, self.lease, done)

    def give_back(self, claims):
        ledger.commit(self.services, self.lease, returned=[ledger.Returned(c) for c in claims])

    def batch(self, batch_id):
        return self.http.get(f"/v1/batches/{batch_id}").raise_for_status().json()

    def act(self, batch_id, action, **body):
        root = "/v1" if action == "cancel" else "/slackwater/v1"
        return self.http.post(f"{root}/batches/{batch_id}/{action}", json=body or None)

    def results(self, batch_id, **query):
        return self.http.get(f"/slackwater/v1/batches/{batch_id}/results", params=query)

    def lines(self, file_id):
        text = self.http.get(f"/v1/files/{file_id}/content").raise_for_status().text
        return [json.loads(line) for line in text.splitlines()]

    def stored(self):
        return stored_objects(self.services)


def stored_objects(services):
    """All that is in the file store, by key."""
    store = services.storage._store
    if services.settings.storage_url:
        keys = [entry["path"] for page in store.list() for entry in page]
        return {key: bytes(store.get(key).bytes()) for key in keys}
    # A listing would hide what a writer left half done.
    root = services.settings.data_dir / "store"
    files = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


@pytest.fixture
def lost_wake_ups(monkeypatch):
    monkeypatch.setattr(Broker, "wake", lambda *_: None)


@pytest.fixture
def rig(services, http, lost_wake_ups):
    return Rig(services, http)


@pytest.fixture
def listing_rig(rig):
    """Its backend lists its models, as reuse needs. The test still gives the answers."""
    with SimEngine() as rig.engine:
        yield rig
