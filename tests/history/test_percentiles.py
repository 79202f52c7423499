import random
import statistics
import time
from contextlib import closing
from dataclasses import replace

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, Table, select

from app.history.models import Sample, figures_of
from app.history.percentiles import cumulative, percentile
from app.history.reading import Sums
from app.history.report import impact_report
from app.infra import schema
from app.infra.db import Database
from bench.engine import H100
from tests.support.calls import chat as chat_body
from tests.support.dispatching import Rig, chats
from tests.support.engine import SimEngine
from tests.support.history import chat, record
from tests.support.policy import ok


@pytest.mark.parametrize(
    ("counts", "p50", "p95"),
    [
        ({}, None, None),
        ({0.001: 3}, 0.001, 0.001),
        ({float("inf"): 3}, 32.8, 32.8),
        ({0.128: 1}, (0.108 * 0.128) ** 0.5, 0.108**0.05 * 0.128**0.95),
        ({0.128: 0.3, 32.8: 0.1 + 0.2}, 0.128, 27.6**0.1 * 32.8**0.9),
    ],
)
def test_a_percentile_is_interpolated_in_log_space_and_stays_within_the_edges(counts, p50, p95):
    up_to = cumulative(Sums({("ttft", edge): chats for edge, chats in counts.items()}), "ttft")
    assert (percentile(up_to, 50), percentile(up_to, 95)) == pytest.approx((p50, p95))


@pytest.mark.both_stacks
def test_any_span_has_the_percentiles_of_all_its_chats_together(http, services):
    chance, seen = random.Random(0), []
    for since, ago, backend, chats_timed, scale in (
        ("1h", 60, "a", 2000, 0.05),
        ("24h", 7200, "a", 200, 1.0),
        ("7d", 3 * 86400, "b", 3000, 0.2),
        ("400d", 90 * 86400, "a", 500, 0.01),
    ):
        times = [scale * chance.lognormvariate(0, 0.5) for _ in range(chats_timed)]
        record(services.db, backend, ago=ago, timed={"ttft": times})
        seen += times
        total = ok(http.get("/slackwater/v1/report", params={"since": since}))["total"]
        true, beside = statistics.quantiles(seen, n=100), total["chat_with_batch"]
        found = beside["ttft_p50_seconds"], beside["ttft_p95_seconds"]
        assert found == pytest.approx((true[49], true[94]), rel=0.04)
        assert total["chat_without_batch"]["ttft_p50_seconds"] is beside["tpot_p50_seconds"] is None


@pytest.mark.both_stacks
def test_history_from_before_the_buckets_opens_whole(request, scaled_out, tmp_path):
    url = f"sqlite:///{tmp_path}/old.db"
    if scaled_out:
        url = request.getfixturevalue("servers").postgres.new_database()
    with closing(Database(url)) as db:
        with db.engine.begin() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(schema._SCRIPTS))
            command.upgrade(config, "0006")
            old = Table("history", MetaData(), autoload_with=connection)
            row = {column.name: 0 for column in old.columns} | chat(10, 0.1, 0.02) | {"answers": 7}
            row |= {"step": 1, "start": int(time.time()), "backend": "a", "reason": "pacing"}
            connection.execute(old.insert().values(row | {"loaded": True}))
            kept = select(*(column for column in old.columns if column.name in figures_of(Sample)))
            before = connection.execute(kept).all()
        schema.migrate(db)
        with db.read() as session:
            assert session.execute(kept).all() == before
            total = impact_report(session, "1h").total
    assert (total.answers, total.chat.ttft_seconds) == (7, pytest.approx(0.1))
    assert total.chat.ttft_p50_seconds is None


def test_a_dispatcher_beside_the_plugin_measures_chat_and_asks_for_no_policy(services):
    def measured():
        engine.answer("/v1/chat/completions", chat_body("hello", max_tokens=8))
        with services.db.read() as session:
            found = impact_report(session, "1h").total.chat_with_batch
        return found.ttft_p50_seconds and found.tpot_p50_seconds and found

    with SimEngine(replace(H100, plugin=True)) as engine, Rig(services, engine) as rig:
        rig.apply("backends: {main: {scheduling_policy: fcfs}}")
        rig.seed(chats(50, max_tokens=4000, ignore_eos=True))
        rig.start()
        found = rig.until(measured)
        rig.until(lambda: rig.status.get("figures", {}).get("sight") == "plugin")
        assert rig.status["warnings"] == []
    assert found.ttft_p50_seconds <= found.ttft_p95_seconds
    assert found.ttft_seconds > 0


def test_without_the_plugin_an_order_of_arrival_is_warned_of(services):
    with SimEngine(hang=True) as engine, Rig(services, engine) as rig:
        rig.apply("backends: {main: {scheduling_policy: fcfs}}")
        rig.seed(chats(1))
        rig.start()
        rig.until(lambda: "schedule by arrival" in str(rig.status["warnings"]))
