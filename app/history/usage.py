"""What each tenant has been served in each class."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from app.history.models import USAGE_FIGURES, Usage
from app.history.reading import Sums
from app.history.store import add_answers, add_rows, periods_at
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

    Rows are written in one order, the backends' first, so that nothing can deadlock.
    """
    accounts: defaultdict[Account, Counter[str]] = defaultdict(Counter)
    backends: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (account, backend), figures in counts.items():
        if figures:
            accounts[account].update(figures)
        if backend and figures["answers"]:
            backends[backend].update({name: figures[name] for name in _OF_A_BACKEND})
    moment, blank = now(session), dict.fromkeys(USAGE_FIGURES, 0.0)
    for backend in sorted(backends):
        add_answers(session, backend, moment, backends[backend])
    rows = {
        (*period, *account): blank | dict(accounts[account])
        for account in sorted(accounts)
        for period in periods_at(moment)
    }
    add_rows(session, Usage, rows)


def of_tenant(tenant: str | None) -> ColumnElement[bool]:
    return true() if tenant is None else Usage.tenant == tenant


def usage_by(
    session: Session, condition: ColumnElement[bool], *groups: InstrumentedAttribute[Any]
) -> Iterator[tuple[tuple[Any, ...], Sums]]:
    totals = (func.sum(Usage.__table__.columns[name]) for name in USAGE_FIGURES)
    query = select(*groups, *totals).where(condition).group_by(*groups).order_by(*groups)
    for row in session.connection().execute(query):
        yield row[: len(groups)], Sums(dict(zip(USAGE_FIGURES, row[len(groups) :], strict=True)))
