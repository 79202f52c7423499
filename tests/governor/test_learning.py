import json
import random

import pytest

from app.backends.costs import learned_costs
from bench.engine import CPU, H100
from bench.virtual import World, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import Limited, watch
from workers.governor.chat import Gaps
from workers.governor.costs import CostFit


@pytest.mark.parametrize(
    ("profile", "chat", "batch", "seconds"),
    [(H100, "steady", LARGE_BATCH, 60), (CPU, "light", SMALL_BATCH, 120)],
)
def test_an_engines_costs_are_learned_under_load(profile, chat, batch, seconds):
    sender = Limited(batch)
    simulate(profile, chat_workload(chat, seconds), sender, seconds)
    costs = learned_costs(json.loads(json.dumps(sender.governor.learned())))
    assert costs.prompt == pytest.approx(profile.prefill_token_seconds, rel=0.25)
    assert costs.step + 4 * costs.output == pytest.approx(profile.duration(0, 4, 4000), rel=0.2)


def test_a_change_of_speed_is_followed_through_noise():
    rng, fit = random.Random(0), CostFit()
    for speed in (1.0, 1.4, 0.7):
        for _ in range(1000):
            prompt, output = rng.choice([0, 256, 512]), 30 * rng.randint(1, 8)
            seconds = (30 * 0.03 + prompt * 0.001 + output * 0.002) * speed
            fit.add(seconds * rng.lognormvariate(0, 0.05), 30, prompt, output)
        assert fit.costs == pytest.approx((0.03 * speed, 0.001 * speed, 0.002 * speed), rel=0.12)


def test_our_own_requests_are_never_taken_for_chat():
    sender = Limited(SMALL_BATCH)
    world = World(H100, [], sender, 20)
    seen = watch(world, sender, every=0.05)
    assert world.run().batch_tokens
    assert not any(moment.status.chat_sequences for moment in seen)


def test_a_lull_is_filled_soon_between_bursts_and_not_between_random_chats():
    rng = random.Random(0)
    bursts = [rng.uniform(10, 40) if n % 50 == 0 else 0.1 for n in range(500)]
    random_gaps = [rng.expovariate(1 / 5) for _ in range(500)]
    assert Gaps(bursts, quiet_s=3).lull_s(0.03) > 10
    assert Gaps(random_gaps, quiet_s=25).lull_s(0.03) == 0
    assert Gaps(random_gaps, quiet_s=300).lull_s(0.03) > 10


def test_a_noisy_machine_does_not_make_prompts_look_dear():
    """A stretch lasts a second, so a slow moment means fewer steps and not more time."""
    found = []
    for seed in range(10):
        rng, fit = random.Random(seed), CostFit()
        for _ in range(150):
            prompt, sequences = rng.choice([0, 96, 256, 352]), rng.uniform(1, 2.5)
            steps = (rng.lognormvariate(0, 0.25) - prompt * 0.0003) / (0.011 + sequences * 0.002)
            fit.add(1.0, steps, prompt, steps * sequences)
        found.append(fit.costs.prompt / fit.costs.step)
    assert sum(found) / len(found) == pytest.approx(0.0003 / 0.011, rel=0.25)
