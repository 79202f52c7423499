import json
import random
from dataclasses import replace

import pytest

from app.backends.costs import learned_costs
from app.contract.policy import Policy
from bench.engine import CPU, H100
from bench.virtual import World, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import Limited, watch
from workers.governor.chat import Gaps
from workers.governor.costs import CostFit
from workers.governor.limiter import Limiter
from workers.governor.ttfts import Ttfts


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


@pytest.mark.parametrize("seed", [1, 11])
def test_a_few_sparse_chats_show_that_the_prompts_of_short_answers_are_not_free(seed):
    chats = chat_workload("steady", 30, seed, 0.2)
    sender = Limited(replace(LARGE_BATCH, output_scale=0.025), seed=seed)
    simulate(H100, chats, sender, 30)
    assert learned_costs(sender.governor.learned()).prompt > 0.7 * H100.prefill_token_seconds


def test_a_prompt_is_followed_by_a_pause_only_if_it_can_push_a_chat_into_the_tail():
    alike, varied = Ttfts(), Ttfts()
    assert alike.pause_after(1.0, Policy()) == 0
    for number in range(100):
        alike.add(0.1)
        varied.add(0.1 if number % 10 else 1.0)
    assert alike.pause_after(0.01, Policy()) == varied.pause_after(0.1, Policy()) == 0
    # All but 16 ms of the step is too long a wait, and 3% of chats may arrive in that.
    assert alike.pause_after(0.1, Policy()) == pytest.approx(0.084 / 0.03, rel=0.01)
    assert alike.pause_after(0.1, Policy(allowance=0.5)) == pytest.approx(0.168 / 0.03, rel=0.01)
    assert alike.pause_after(0.1, Policy(slowdown=None, ttft_seconds=0.3)) == 0
    assert varied.pause_after(0.1, Policy(ttft_seconds=0.15)) > 0


def test_a_pause_for_chats_sake_ends_when_chat_has_gone():
    limiter = Limiter(Policy(allowance=0.1), {"gaps_s": [1.0] * 100})
    for prompt in (0, 200, 400, 100):
        limiter.fit.add(0.5 + prompt * 0.001, 20, prompt, 20)
    limiter.chat_ttfts.add(0.05)
    limiter.started(0, 200, False, 0)
    for quiet_s, delayed in ((10, True), (20, False)):
        limiter.gaps.quiet_s = quiet_s
        limiter.update(quiet_s, True, 1)
        assert limiter.delays(quiet_s, 200) is delayed
