import json
import random

import pytest

from app.backends.costs import Costs, StepLoad, learned_costs
from app.contract.policy import Policy
from bench.engine import CPU, H100
from bench.virtual import Governed, World, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import watch
from workers.governor.budget import beside_chat, between_chats
from workers.governor.chat_statistics import ChatStatistics
from workers.governor.cost_estimator import CostEstimator


@pytest.mark.parametrize(
    ("profile", "chat", "batch", "seconds"),
    [(H100, "steady", LARGE_BATCH, 30), (CPU, "light", SMALL_BATCH, 120)],
)
def test_an_engines_costs_are_learned_under_load(profile, chat, batch, seconds):
    sender = Governed(batch)
    simulate(profile, chat_workload(chat, seconds), sender, seconds)
    costs = learned_costs(json.loads(json.dumps(sender.governor.learned())))
    # The model has no term for the overhead of a step with prefill, so `fixed` may take that in.
    most = profile.step_seconds + profile.mixed_step_seconds
    assert 0.95 * profile.step_seconds < costs.fixed < 1.05 * most
    assert costs.prefill == pytest.approx(profile.prefill_token_seconds, rel=0.1)
    assert costs.step(StepLoad(0, 8, 4000)) == pytest.approx(profile.duration(0, 8, 4000), rel=0.05)


def test_noise_and_freezes_teach_nothing_and_a_change_of_speed_is_followed():
    rng, truth, estimator = random.Random(0), Costs(0.03, 0.001, 0.002, 0.0), CostEstimator()
    for speed in (1.0, 1.4, 0.7):
        for step in range(1500):
            load = StepLoad(rng.choice([0, 0, 0, 32, 96]), rng.randint(1, 8), 1000, batched=0)
            seconds = truth.step(load) * speed * rng.lognormvariate(0, 0.08)
            estimator.observe(load, seconds + (2.0 if step % 200 == 100 else 0), 1)
        assert estimator.costs.fixed == pytest.approx(truth.fixed * speed, rel=0.12)
        assert estimator.costs.prefill == pytest.approx(truth.prefill * speed, rel=0.12)


def teach(estimator, seconds, speed=1.0, noise=0.0):
    rng, truth = random.Random(0), Costs(0.03, 0.001, 0.002, 0.0)
    while seconds > 0:
        load = StepLoad(rng.choice([0, 0, 0, 32, 96]), rng.randint(1, 8), 1000, batched=0)
        step = truth.step(load) * speed * rng.lognormvariate(0, noise)
        estimator.observe(load, step, 1)
        seconds -= step


def shares(costs):
    """Of a step's fixed part: what we may add beside chat, and between chats."""
    chat = ChatStatistics(True, [200])
    chat.seen(0.0, 1, was_idle=True)
    between = between_chats(Policy(), costs, chat, 1.0, page_delay_s=0.0, steps_ahead=0.5)
    both = beside_chat(Policy(), costs, chat, 1.0), between
    return [budget.step_s / costs.fixed for budget in both]


def test_an_erratic_engine_gets_less_work_also_after_a_handover():
    def after(noise):
        teach(estimator := CostEstimator(), 60, noise=noise)
        return shares(CostEstimator(estimator.saved()).costs)

    assert after(0.02) == pytest.approx(after(0.0), rel=0.05)
    for steady, erratic, wild in zip(after(0.0), after(0.1), after(1.0), strict=True):
        assert steady > 1.15 * erratic > erratic > wild > 0


def test_an_engine_that_slows_gets_less_work_until_that_speed_is_usual():
    teach(estimator := CostEstimator(), 120)
    before = shares(estimator.costs)
    teach(estimator, 5, speed=1.25)
    for usual, slowed in zip(before, shares(estimator.costs), strict=True):
        assert slowed < 0.6 * usual
    teach(estimator, 120, speed=1.25)
    assert shares(estimator.costs) == pytest.approx(before, rel=0.05)


@pytest.mark.parametrize("streams", [True, False])
def test_our_own_requests_are_never_taken_for_chat(streams):
    sender = Governed(SMALL_BATCH, streams=streams)
    world = World(CPU, [], sender, 120)
    seen = watch(world, sender, every=0.05)
    world.run()
    assert {moment.status.chat_sequences for moment in seen} == {0}
    assert seen.mean_open(60, 120) > 0.8 * CPU.max_sequences
    assert sender.governor.learned()["had_chat"] is False
    assert sender.governor.learned()["slots"] == CPU.max_sequences


def test_state_of_another_format_is_ignored():
    sender = Governed(SMALL_BATCH, learned={"format": 99, "costs": "something else"})
    assert simulate(CPU, [], sender, 40).finished
