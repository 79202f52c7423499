"""`Engine` and `Runner` hold the checks that are made at every step and at the end."""

import inspect
import random

import pytest

from slackwater_vllm.engine.admission_only import AdmissionSelector
from slackwater_vllm.engine.full import FullSelector
from slackwater_vllm.engine.held import HeldQueue
from slackwater_vllm.engine.kv_cache import BatchFirstEviction, KvCache
from slackwater_vllm.engine.pieces import Pieces
from slackwater_vllm.engine.selection import Selector
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.policy import Pacer
from tests.plugin.real.building import stock_class
from tests.plugin.real.engine import Engine
from tests.plugin.real.workloads import NAMES, SEEDS, draw

OWNERS = (Tracker, HeldQueue, Selector, FullSelector, AdmissionSelector, KvCache, Pacer)
HOOKS = [(Pieces, "cut")] + [
    (owner, name)
    for owner in (*OWNERS, BatchFirstEviction)
    for name, member in vars(owner).items()
    if inspect.isfunction(member) and name != "__init__"
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", NAMES)
def test_every_request_ends_and_chat_comes_first(kind, seed):
    assert Engine(*draw(kind, seed)).run().paces


@pytest.mark.parametrize("seed", SEEDS[1::3])
@pytest.mark.parametrize("kind", NAMES)
def test_with_no_batch_work_the_schedule_is_the_stock_one(kind, seed):
    def told(step):
        return (
            list(step.num_scheduled_tokens.items()),
            [(new.block_ids, new.num_computed_tokens) for new in step.scheduled_new_reqs],
            step.scheduled_cached_reqs,
            step.scheduled_spec_decode_tokens,
            step.scheduled_encoder_inputs,
            step.preempted_req_ids,
            step.finished_req_ids,
        )

    traffic = draw(kind, seed, batch_share=0)
    ours, stock = Engine(*traffic).run(), Engine(*traffic, stock=True).run()
    assert ours.paces
    assert list(map(told, ours.steps)) == list(map(told, stock.steps))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
@pytest.mark.parametrize(("owner", "name"), HOOKS, ids=[f"{o.__name__}.{n}" for o, n in HOOKS])
def test_a_fault_anywhere_leaves_every_request_finishing(owner, name, seed, monkeypatch, log):
    rng = random.Random(f"{name}/{seed}")
    traffic = draw(
        "connector" if owner is AdmissionSelector else rng.choice(NAMES), rng.randrange(1000)
    )
    real, afterwards = getattr(owner, name), rng.random() < 0.5
    fails_at, faults = rng.choice([0.0, rng.uniform(0, 0.5), rng.uniform(0, 2)]), []

    def faulty(*args, **kwargs):
        if engine.now < fails_at:
            return real(*args, **kwargs)
        if afterwards:
            real(*args, **kwargs)
        faults.append(name)
        raise RuntimeError("planted")

    engine = Engine(*traffic)
    monkeypatch.setattr(owner, name, faulty)
    engine.run()
    assert engine.paces == (not faults)
    assert ("stock scheduler" in log.text) == bool(faults)
    is_stock = type(engine.scheduler).schedule is stock_class(engine.setup).schedule
    assert is_stock == bool(faults)
