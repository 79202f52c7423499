"""The ways of sending a batch that a benchmark compares."""

from dataclasses import dataclass

KINDS = {
    "alone": "chat alone",
    "batch": "batch alone",
    "flood": "priority only",
    "fixed": "fixed limit",
    "errors": "back-off on errors",
    "slackwater": "Slackwater",
    "gateway": "Slackwater with gateway",
    "plugin": "Slackwater with plugin",
    "plugin-schema": "Slackwater with plugin, schemas",
    "flex": "flex callers",
    "plugin-flex": "flex callers with plugin",
}
WITH_PLUGIN = ("plugin", "plugin-schema", "plugin-flex")
FLEX = ("flex", "plugin-flex")
OURS = ("slackwater", "gateway", "flex", *WITH_PLUGIN)
BATCH_PRIORITY = 10


@dataclass(frozen=True, slots=True)
class Arm:
    kind: str
    limit: int = 0
    """The most requests at once, where the arm is not a batch of Slackwater's."""

    @property
    def name(self) -> str:
        return f"{KINDS[self.kind]} {self.limit}" if self.kind == "fixed" else KINDS[self.kind]


ALONE = Arm("alone")


def arms_of(kinds: list[str], sweep: list[int], flood: int) -> list[Arm]:
    """Chat alone and batch alone come first in any case: the others are measured against them."""
    arms = [ALONE, Arm("batch", flood)]
    for kind in kinds:
        if kind == "fixed":
            arms += [Arm(kind, limit) for limit in sweep]
        elif kind not in ("alone", "batch"):
            arms.append(Arm(kind, flood if kind in ("flood", "errors", *FLEX) else 0))
    return arms
