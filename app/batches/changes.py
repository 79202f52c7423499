"""Whether a batch's requests would go to the same route, models and weights today."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import select

from app.backends.addresses import is_chosen
from app.backends.repository import list_backends
from app.backends.weights import cards_now
from app.contract.live import live_contract
from app.infra.services import Services
from app.inputs.reading import canonical_endpoint
from app.ledger.models import Batch, BatchModel


class Weights(NamedTuple):
    """The ids of the weights behind each model's name, on the backends that may run a batch."""

    confirmed: Mapping[str, set[str]]
    """By the backends that answered just now."""
    last_known: Mapping[str, set[str]]
    """The same, and for a model that none of those lists, by the stored lists of the others."""


def weights_today(services: Services, batch: Batch) -> Weights:
    with services.db.read() as session:
        backends = list_backends(session)
    backends = [b for b in backends if is_chosen(b.name, batch.backend) and not b.leaving]
    contract, answered = live_contract(services).current(), cards_now(backends)
    confirmed: dict[str, set[str]] = defaultdict(set)
    stored: dict[str, set[str]] = defaultdict(set)
    for backend in backends:
        cards = answered.get(backend.name, backend.models or {})
        found = confirmed if backend.name in answered else stored
        for model in cards:
            found[model].add(contract.weights(backend.name, cards, model))
    return Weights(dict(confirmed), {**stored, **confirmed})


def changes_since(services: Services, batch: Batch, endpoint: str | None) -> Iterator[str]:
    """Each is a clause about the batch. A model that is merely not served is no change."""
    if endpoint and canonical_endpoint(endpoint) != batch.endpoint:
        yield f"which ran {batch.endpoint} and not {endpoint}"
    with services.db.read() as session:
        used = session.scalars(select(BatchModel).filter_by(batch_number=batch.number)).all()
    served = weights_today(services, batch).last_known if used else {}
    aliases = services.settings.model_aliases
    for then in used:
        target = then.asked if then.asked in served else aliases.get(then.asked, then.asked)
        if then.asked and target != then.model:
            yield f"for which {then.asked!r} stood for the model {then.model!r}, not {target!r}"
        elif not then.asked and served and then.model not in served:
            yield f"which ran the model {then.model!r}, in whose place another is served now"
        elif then.weights and then.model in served and served[then.model].isdisjoint(then.weights):
            yield f"whose model {then.model!r} has other weights now"
