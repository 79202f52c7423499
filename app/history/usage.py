"""What each tenant has been served in each class."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy.orm import Session

from app.history import store
from app.history.models import UsageSample
from app.infra.db import now

WAIT_EDGES = {1: "waits_over_1s", 10: "waits_over_10s", 60: "waits_over_60s"}
_OF_A_BACKEND = ("answers", "input_tokens", "output_tokens")


class Account(NamedTuple):
    tenant: str
    queue_class: str
    flex: bool


def answer_figures(input_tokens: int, output_tokens: int, waited_s: float) -> dict[str, float]:
    """What one answered flex request adds."""
    figures = {"answers": 1, "input_tokens": input_tokens, "output_tokens": output_tokens}
    waits = {name: 1 for edge, name in WAIT_EDGES.items() if waited_s > edge}
    return {**figures, **waits, "wait_seconds": waited_s}


def add(session: Session, counts: Mapping[tuple[Account, str | None], Counter[str]]) -> None:
    """`counts` are by account, and by the backend that answered.

    Call it in the transaction that saves the answers, so that a crash cannot part the two.
    Rows are written in one order, the backends' first, so that nothing can deadlock.
    """
    accounts: defaultdict[Account, Counter[str]] = defaultdict(Counter)
    backends: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (account, backend), figures in counts.items():
        if figures:
            accounts[account].update(figures)
        if backend and figures["answers"]:
            backends[backend].update({name: figures[name] for name in _OF_A_BACKEND})
    moment = now(session)
    for backend in sorted(backends):
        # Answers take no time, and so have no reason.
        answers = store.Stretch(moment - 0.001, moment, "", True, backends[backend])
        store.add(session, backend, [answers])
    periods = [
        (store.EVER, store.EVER),
        *((step, int(moment // step) * step) for step in store.KEPT),
    ]
    rows = {
        (*period, *account): accounts[account] for account in sorted(accounts) for period in periods
    }
    store.add_rows(session, UsageSample, rows)
