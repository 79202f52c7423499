"""What the plugin adds to a step of 256 decoding sequences. Run `scripts/test-plugin overhead`.

The stock scheduler and the plugin take turns step by step, so that both meet the same noise. Times
are those of the CPU, so that waiting for a busy core is not counted.
"""

import gc
import logging
from statistics import mean, median
from time import thread_time

from slackwater_vllm.settings import PluginSettings
from tests.plugin.real.building import Ask, Setup, build, request_for
from tests.plugin.real.runner import result_for

SEQUENCES, WARM_UP_STEPS, STEPS = 256, 300, 1000


class Arm:
    def __init__(self, setup, batch_requests, held, stock):
        self.scheduler, self.now = build(setup, stock), 0.0
        self.seconds, self.sizes = [], []
        if not stock:
            self.scheduler.tracker.set_clocks(lambda: self.now, lambda: self.now)
        # The bound is loose enough for all batch work to fit, so both do the same work.
        loose = PluginSettings(slowdown=10.0)
        for n in range(SEQUENCES + held):
            priority = 10 if n >= SEQUENCES - batch_requests else 0
            ask = Ask(f"r{n:05}", (n,) * 32, 2 * STEPS, priority, settings=None if n else loose)
            self.scheduler.add_request(request_for(ask, setup, 0.0))

    def step(self):
        began = thread_time()
        output = self.scheduler.schedule()
        seconds = thread_time() - began
        names, requests = list(output.num_scheduled_tokens), self.scheduler.requests
        result = result_for(
            names, [[] if requests[name].is_prefill_chunk else [1] for name in names]
        )
        self.now += 0.01 + 1e-5 * output.total_num_scheduled_tokens
        began = thread_time()
        self.scheduler.update_from_output(output, result)
        self.seconds.append(seconds + thread_time() - began)
        self.sizes.append(len(names))


def compare(asynchronous, batch_requests, held):
    setup = Setup(asynchronous, slots=SEQUENCES, blocks=24_000, tokens=8192)
    stock, ours = arms = [Arm(setup, batch_requests, held, stock) for stock in (True, False)]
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
        f"| {'AsyncScheduler' if asynchronous else 'Scheduler'} | {batch_requests} | {held} "
        f"| {1000 * median(stock.seconds[n] for n in full):.2f} "
        f"| {median(added):.2f} | {mean(added):.2f} |"
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| Base | Batch, running | Batch, held | Stock, ms | Added, median | Added, mean |")
    print("|---|---|---|---|---|---|")
    for asynchronous in (False, True):
        for batch_requests, held in ((0, 0), (128, 0), (256, 0), (128, 2000)):
            compare(asynchronous, batch_requests, held)
