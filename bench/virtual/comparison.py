"""Every arm, on the same chats."""

from collections.abc import Iterator
from dataclasses import replace

from app.contract.policy import Policy
from bench.arms import WITH_PLUGIN, Arm
from bench.engine import Profile
from bench.results import Run
from bench.virtual.senders import ErrorBackoff, Fixed, Governed, NoBatch, Sender
from bench.virtual.world import batch_alone, simulate
from bench.workloads import BatchShape, ChatRequest


def compare(
    profile: Profile,
    arms: list[Arm],
    chats: list[ChatRequest],
    batch: BatchShape,
    policy: Policy,
    seconds: float,
    seed: int,
) -> Iterator[tuple[Arm, Run]]:
    for arm in arms:
        sender: Sender
        match arm.kind:
            case "batch":
                yield arm, batch_alone(profile, batch, seconds, seed)
                continue
            case "alone":
                sender = NoBatch()
            case "flood" | "fixed":
                sender = Fixed(batch, arm.limit, seed)
            case "errors":
                sender = ErrorBackoff(batch, arm.limit, seed)
            case _:
                # The same chats are played alone, so no control window is needed.
                gateway = arm.kind == "gateway"
                sender = Governed(batch, policy, seed, gateway=gateway, control_windows=False)
        yield (
            arm,
            simulate(replace(profile, plugin=arm.kind in WITH_PLUGIN), chats, sender, seconds),
        )
