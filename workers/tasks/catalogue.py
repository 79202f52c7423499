"""The models that batches can have, found by asking the backends where their lists fall short."""

from dataclasses import replace

from app.backends.addresses import is_chosen
from app.backends.labels import without_address
from app.backends.repository import list_backends, served_models
from app.batches.repository import models_in_use
from app.forecast.repository import models_at_zero
from app.infra.services import Services
from app.inputs.reading import ServedModels
from app.ledger.models import Batch
from slackwater._shared.reading.problems import Refusal
from workers.engines.vllm.listing import look_for_models

# A file can name another unknown model on every line, and each costs a call to every backend.
_MOST_MISSES = 4


class Catalogue:
    """Resolves the models of one batch's lines."""

    def __init__(self, services: Services, batch: Batch) -> None:
        self._services, self._batch = services, batch
        self._missed: set[str] = set()
        self.models = self._listed()

    def resolve(self, name: str | None) -> str:
        try:
            return self.models.resolve(name)
        except Refusal as refusal:
            asked = name in self._missed or len(self._missed) == _MOST_MISSES
            if name is None or refusal.code != "model_not_found" or asked:
                raise
        target = self.models.aliases.get(name, name)
        self._look_for(target)
        if target not in self.models.names:
            self._missed.add(name)
        return self.models.resolve(name)

    def _look_for(self, model: str) -> None:
        batch, db = self._batch, self._services.db
        with db.read() as session:
            backends = [one for one in list_backends(session) if is_chosen(one.name, batch.backend)]
        allowed = batch.allowed_models is None or model in batch.allowed_models
        # A resolver joins the name to its folder of adapters, which no user may lead it out of.
        contained = not model.startswith("/") and ".." not in model
        doubts = look_for_models(db, backends, [model] if allowed and contained else [])
        for backend in backends:
            doubts = [without_address(backend, doubt) for doubt in doubts]
        self.models = replace(self._listed(), doubts=doubts)

    def _listed(self) -> ServedModels:
        with self._services.db.read() as session:
            served = {model: model for model in models_at_zero(session, self._batch.backend)}
            served |= served_models(session, only=self._batch.backend)
        aliases = self._services.settings.model_aliases
        return ServedModels(served, aliases, self._batch.allowed_models, served)


def look_for_lost_models(services: Services) -> None:
    """Running batches may need an adapter that was loaded on first use, and lost in a restart."""
    with services.db.read() as session:
        lost = models_in_use(session) - served_models(session).keys()
        backends = [one for one in list_backends(session) if one.takes_work and not one.known_down]
    if lost:
        look_for_models(services.db, backends, lost)
