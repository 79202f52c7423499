"""The models that batches can have, found by asking the backends where their lists fall short."""

from app.backends.addresses import is_chosen
from app.backends.labels import without_address
from app.backends.repository import list_backends, served_models
from app.batches.repository import models_in_use
from app.forecast.repository import models_at_zero
from app.infra.services import Services
from app.inputs.reading import ServedModels
from app.ledger.models import Batch
from workers.engines.vllm.listing import look_for_models

# A file can name another unknown model on every line, and each costs a call to every backend.
_MOST_MISSES = 4


class Catalogue(ServedModels):
    """Resolves the models of one batch's lines."""

    def __init__(self, services: Services, batch: Batch) -> None:
        super().__init__((), services.settings.model_aliases, batch.allowed_models)
        self._db, self._choice = services.db, batch.backend
        self._missed: set[str] = set()
        self._read_lists()

    def resolve(self, name: str | None) -> str:
        is_known = not name or name in self.names or self.aliases.get(name) in self.names
        if name and not is_known and name not in self._missed and len(self._missed) < _MOST_MISSES:
            self._look_for(target := self.aliases.get(name, name))
            if target not in self.names:
                self._missed.add(name)
        return super().resolve(name)

    def _look_for(self, model: str) -> None:
        with self._db.read() as session:
            backends = [b for b in list_backends(session) if is_chosen(b.name, self._choice)]
        allowed = self.allowed is None or model in self.allowed
        # A resolver joins the name to its folder of adapters, which no user may lead it out of.
        contained = not model.startswith("/") and ".." not in model
        self.doubts = look_for_models(self._db, backends, [model] if allowed and contained else [])
        for backend in backends:
            self.doubts = [without_address(backend, doubt) for doubt in self.doubts]
        self._read_lists()

    def _read_lists(self) -> None:
        with self._db.read() as session:
            at_zero = {model: model for model in models_at_zero(session, self._choice)}
            self.names = self.roots = at_zero | served_models(session, only=self._choice)


def look_for_lost_models(services: Services) -> None:
    """Running batches may need an adapter that was loaded on first use, and lost in a restart."""
    with services.db.read() as session:
        lost = models_in_use(session) - served_models(session).keys()
        backends = [b for b in list_backends(session) if b.takes_work and not b.known_down]
    if lost:
        look_for_models(services.db, backends, lost)
