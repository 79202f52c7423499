"""What the plugin adds to a step of 256 decoding sequences. Run `scripts/test-plugin overhead`.

The stock scheduler and the plugin take turns step by step, so that both meet the same noise.
"""

import gc
import logging
from statistics import mean, median
from time import perf_counter

from vllm.v1.outputs import ModelRunnerOutput

from slackwater_vllm.settings import Settings
from tests.plugin.real.building import Ask, Setup, build, request_for

SEQUENCES, WARM_UP_STEPS, STEPS = 256, 300, 1000


class Arm:
    def __init__(self, setup, batch_requests, stock):
        self.scheduler, self.now = build(setup, stock), 0.0
        self.seconds, self.sizes = [], []
        if not stock:
            self.scheduler.reports = True
            self.scheduler.tracker.set_clocks(lambda: self.now, lambda: self.now)
        # The bound is loose enough for all batch work to fit, so both do the same work.
        salt = Settings(slowdown=10.0).to_salt()
        for n in range(SEQUENCES):
            priority = 10 if n < batch_requests else 0
            ask = Ask(f"r{n}", (n,) * 32, 2 * STEPS, priority, salt=None if n else salt)
            self.scheduler.add_request(request_for(ask, setup, 0.0))

    def step(self):
        began = perf_counter()
        output = self.scheduler.schedule()
        seconds = perf_counter() - began
        names, requests = list(output.num_scheduled_tokens), self.scheduler.requests
        sampled = [[] if requests[name].is_prefill_chunk else [1] for name in names]
        result = ModelRunnerOutput(names, {name: n for n, name in enumerate(names)}, sampled)
        self.now += 0.01 + 1e-5 * output.total_num_scheduled_tokens
        began = perf_counter()
        self.scheduler.update_from_output(output, result)
        self.seconds.append(seconds + perf_counter() - began)
        self.sizes.append(len(names))


def compare(asynchronous, batch_requests):
    setup = Setup(asynchronous, slots=SEQUENCES, blocks=24_000, tokens=8192)
    stock, ours = arms = [Arm(setup, batch_requests, stock) for stock in (True, False)]
    # vLLM's engine does the same after it has started.
    gc.collect()
    gc.freeze()
    for n in range(WARM_UP_STEPS + STEPS):
        for arm in arms[:: 1 if n % 2 else -1]:
            arm.step()
    gc.unfreeze()
    assert ours.scheduler.tracker
    full = [n for n in range(WARM_UP_STEPS, len(ours.sizes)) if ours.sizes[n] == SEQUENCES]
    added = [1000 * (ours.seconds[n] - stock.seconds[n]) for n in full]
    print(
        f"| {'AsyncScheduler' if asynchronous else 'Scheduler'} | {batch_requests} | {len(full)} "
        f"| {1000 * median(stock.seconds[n] for n in full):.3f} "
        f"| {median(added):.3f} | {mean(added):.3f} |"
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| Base | Batch requests | Full steps | Stock, ms | Added, median | Added, mean |")
    print("|---|---|---|---|---|---|")
    for asynchronous in (False, True):
        for batch_requests in (0, SEQUENCES // 2):
            compare(asynchronous, batch_requests)
