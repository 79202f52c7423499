"""Python loads this in a real vLLM's processes, where it notes each step and can plant a fault."""

import json
import os
from importlib.util import find_spec
from pathlib import Path


def spy(folder):
    import slackwater_vllm
    from slackwater_vllm.policy import Pacer

    build, plan = slackwater_vllm.Scheduler.__new__, Pacer.plan

    def note(**event):
        with (folder / "events").open("a") as file:
            file.write(json.dumps(event) + "\n")

    def watched(*args, **kwargs):
        scheduler = build(*args, **kwargs)
        add, schedule = scheduler.add_request, scheduler.schedule
        pool = scheduler.kv_cache_manager.block_pool

        def add_request(request):
            note(
                added=request.request_id,
                priority=request.priority,
                salt=request.cache_salt,
                running=len(scheduler.running),
                free_blocks=pool.get_num_free_blocks(),
            )
            add(request)

        def step(*args, **kwargs):
            output = schedule(*args, **kwargs)
            if output.num_scheduled_tokens or output.preempted_req_ids:
                note(step=output.num_scheduled_tokens, preempted=list(output.preempted_req_ids))
            elif any(held.priority == 0 for held in scheduler.requests.values()):
                note(step={}, preempted=[])
            return output

        scheduler.add_request, scheduler.schedule = add_request, step
        return scheduler

    def faulty(*args, **kwargs):
        if (folder / "fault").exists():
            raise RuntimeError("planted")
        return plan(*args, **kwargs)

    slackwater_vllm.Scheduler.__new__, Pacer.plan = watched, faulty


# It is also loaded by the pip that is about to install the plugin.
if find_spec("slackwater_vllm"):
    spy(Path(os.environ["SPY_FOLDER"]))
