"""A simulated week of chat and 200 batches: `python -m bench.deadlines.week`.

A week before it gives the forecast its history, and one after it keeps new work coming.
"""

import argparse
import random
from collections import Counter
from collections.abc import Sequence

from bench.deadlines.simulation import Run, Simulation
from bench.deadlines.world import MONDAY, WEEK, Engine, Submission, daily_chat, week_of_batches

# One simulated request stands for as many real ones as an idle engine does in about 20 seconds.
FULL_RATE = 150.0


def score(seed: int, load: float, full_rate: float = FULL_RATE) -> Counter[str]:
    """Counts of the middle week's batches."""
    rng = random.Random(seed)
    engine = daily_chat(rng, 5, full_rate)
    weeks = [week_of_batches(rng, engine, MONDAY + n * WEEK, load) for n in range(3)]
    batches, scored = [batch for week in weeks for batch in week], slice(200, 400)
    runs, equal = (
        Simulation(engine, batches, deadlines).run(MONDAY + 3 * WEEK)[scored]
        for deadlines in (True, False)
    )
    counts = Counter(
        batches=len(runs),
        oracle=len(_met_with_perfect_knowledge(engine, batches) & set(weeks[1])),
        equal_shares=sum(run.met for run in equal),
    )
    for run in runs:
        counts.update(_marks(run))
    return counts


def _marks(run: Run) -> dict[str, float]:
    batch, end = run.batch, run.ended_at
    alarms = [at for at, ends in run.forecasts if ends.outlook(batch.deadline, at) != "on_time"]
    is_early = bool(alarms) and alarms[0] <= (batch.at + batch.deadline) / 2
    held = [
        # One that expired has no end, and a range is right if it reaches past the window.
        (ends.earliest_at or 0) <= end <= (ends.latest_at or 0)
        if end
        else (ends.latest_at or 0) > batch.expires_at
        for _, ends in run.forecasts
    ]
    return {
        "met": run.met,
        "late": not run.met,
        "warned_early": not run.met and is_early,
        "false_alarms": run.met and bool(alarms),
        "first_range_held": held[0],
        "ranges_held": sum(held) / len(held),
    }


def _met_with_perfect_knowledge(engine: Engine, batches: Sequence[Submission]) -> set[Submission]:
    """Earliest deadline first, with no shares to keep, knowing all sizes and all future chat.

    Whenever not all can be met it gives up the largest, which is Moore and Hodgson's rule. Plain
    EDF would waste time on those, and be easier to match.
    """
    met, left, done = set(batches), dict[Submission, float](), 0.0
    for new in batches:
        spare, done = engine.work_by(new.at) - done, engine.work_by(new.at)
        for batch in sorted(left, key=lambda batch: batch.deadline):
            left[batch], spare = left[batch] - spare, max(0.0, spare - left[batch])
        left = {batch: work for batch, work in left.items() if work > 0}
        left[new], kept = new.requests * new.request_cost, []
        for batch in sorted(left, key=lambda batch: batch.deadline):
            kept.append(batch)
            if done + sum(map(left.__getitem__, kept)) > engine.work_by(batch.deadline):
                kept.remove(largest := max(kept, key=left.__getitem__))
                met.remove(largest)
        left = {batch: left[batch] for batch in kept}
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 0.7, 0.9])
    options = parser.parse_args()
    print(
        "| Load | Met by EDF | Ours, against EDF | Equal shares, against EDF | First range right ",
        end="",
    )
    print(
        "| All ranges right | Late, warned by half time | Met, but warned |"
        + "\n"
        + "|---" * 8
        + "|"
    )
    for load in options.loads:
        n = sum((score(seed, load) for seed in options.seeds), Counter[str]())
        cells = [
            f"{load:.0%}",
            f"{n['oracle']} of {n['batches']}",
            *(f"{n[name] / n['oracle']:.1%}" for name in ("met", "equal_shares")),
            *(f"{n[name] / n['batches']:.0%}" for name in ("first_range_held", "ranges_held")),
            f"{n['warned_early']} of {n['late']}",
            f"{n['false_alarms']} of {n['met']}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
