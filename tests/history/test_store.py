import random

import pytest
from sqlalchemy import func, select

from app.fleet import registry
from app.history import store
from app.history.models import Bucket, Sample
from app.infra.db import now
from tests.support.history import record
from workers.tasks.clean_up import clean_up

pytestmark = pytest.mark.both_stacks

DAY = 86400


def by_step(db, figure, table=Sample):
    with db.read() as session:
        query = select(table.step, figure).group_by(table.step)
        return dict(session.execute(query).all())


def test_every_resolution_adds_up_to_the_same_and_no_period_is_overfull(services):
    chance, total = random.Random(0), 0
    with services.db.write() as session:
        moment = now(session) - 1000
        for _ in range(20):
            stretches = []
            for _ in range(10):
                seconds, tokens = chance.uniform(0.01, 5), chance.randrange(1000)
                state = chance.choice(["pacing", "chat_active"]), chance.random() < 0.5
                figures = {"seconds": seconds, "output_tokens": tokens}
                stretches.append(store.Stretch(moment, moment + seconds, *state, figures))
                moment, total = moment + seconds, total + tokens
            store.add(session, "a", stretches)
    sums = by_step(services.db, func.sum(Sample.output_tokens))
    assert sums == dict.fromkeys([store.EVER, *store.KEPT], pytest.approx(total))
    fullest = by_step(services.db, func.max(Sample.seconds))
    assert all(fullest[step] <= step + 1e-4 for step in store.KEPT)


def test_the_clean_up_keeps_coarser_periods_for_longer_and_the_totals_for_ever(services):
    registry.register(services.db, "a=http://a.invalid")
    for ago in (60, DAY, 7 * DAY, 100 * DAY, 500 * DAY):
        record(services.db, ago=ago, answers=1, timed={"ttft": [0.1]})
    clean_up(services, lambda: False)
    left = by_step(services.db, func.sum(Sample.answers))
    assert left == pytest.approx({1: 1, 60: 2, 900: 3, 21600: 4, store.EVER: 5})
    assert by_step(services.db, func.sum(Bucket.chats), Bucket) == pytest.approx(left)


def test_a_removed_backend_loses_its_totals_and_keeps_its_past(services):
    record(services.db, "gone", answers=3, timed={"tpot": [0.01, 0.02, 99]})
    store.thin(services.db)
    left = by_step(services.db, func.sum(Sample.answers))
    assert left == pytest.approx(dict.fromkeys(store.KEPT, 3))
    assert by_step(services.db, func.sum(Bucket.chats), Bucket) == pytest.approx(left)
