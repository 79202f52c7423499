"""One run: start a stack, keep it busy, inflict the faults, let it settle, and look for damage."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from tests.faults import checks, orphans
from tests.faults.aiming import Stuck, until
from tests.faults.callers import Callers
from tests.faults.catalogue import FAULTS
from tests.faults.engines import Engines
from tests.faults.stacks import STACKS
from tests.faults.storm import Storm
from tests.faults.users import Users

_SETTLE_SECONDS = 150


@dataclass
class Report:
    landed: Counter = field(default_factory=Counter)
    batches: Counter = field(default_factory=Counter)
    """By their final status."""
    flex: Counter = field(default_factory=Counter)
    """By outcome."""
    answers: int = 0
    answers_by_plugin: int = 0
    table_rows: int = 0
    """Those that were joined to an answer."""
    packed_rows: int = 0
    errors: int = 0
    breaches: list[str] = field(default_factory=list)


def faults_of(stack):
    return [fault for fault in FAULTS if fault.only in (None, stack)]


class Run:
    """The seed fixes the batches and the faults. Their timing is up to the machine."""

    def __init__(self, stack, seed, folder):
        self._stack, self._seed, self._folder = stack, seed, folder.resolve()
        self._report = Report()
        self._began_at = time.monotonic()
        # PostgreSQL runs as another user.
        folder.chmod(0o755)

    def perform(self, faults, count, answers, seconds=float("inf")):
        """Inflict `count` of `faults`, or as many as can begin within `seconds`.

        Users see to it that about `answers` are given meanwhile, spread over the run.
        """
        with ExitStack() as stack:
            stack.callback(orphans.end_processes, self._folder, self.complain)
            self.engines = stack.enter_context(Engines())
            service = STACKS[self._stack](self._folder, self.engines.all, self.complain)
            self.service = stack.enter_context(service.running())
            self.users = stack.enter_context(Users(service.urls, self._seed, self.complain))
            self.callers = stack.enter_context(Callers(service.urls, self._seed, self.complain))
            storm = Storm(self, self._seed, self._began_at + seconds)
            self.users.answers_due = lambda: (
                answers * min(1.1, 0.1 + 1.25 * storm.landed / max(count, 1))
            )
            storm.inflict(faults, count)
            self.users.stop_submitting()
            self.callers.stop_calling()
            self._report.landed = storm.wait_until_healed()
            self._settle_and_check()
        return self._report

    def _settle_and_check(self):
        users = self.users
        self.say("    all faults have healed")
        try:
            until(lambda: users.done, lambda: f"{users.unfinished()} to end", _SETTLE_SECONDS)
            self.say("    all batches have ended")
            until(lambda: self.callers.done, "the flex requests to end", _SETTLE_SECONDS)
            until(lambda: not self.engines.open_lines(), "the last requests to be closed")
            if files := users.listed("files"):
                self.complain(f"Files that nobody knows of are listed: {files}")
            orphans.wait_until_none_is_stored(self.service)
        except Stuck as stuck:
            self.complain(f"The service did not settle: the run {stuck}")
        report = users.call("GET", "/slackwater/v1/report").json()
        report = {
            name: report["total"][name] - sum(flex[name] for flex in report["flex"])
            for name in ("answers", "input_tokens", "output_tokens")
        }
        self._report.flex = self.callers.outcomes
        evidence = checks.Evidence(
            users.jobs, self.engines.sightings(), users.cancels, users.listed("batches"), report
        )
        self.service.stop()
        for breach in checks.breaches(evidence):
            self.complain(breach)
        for job in users.jobs:
            self._count(job)

    def _count(self, job):
        report, notes = self._report, [line["slackwater"] for line in job.output]
        with_plugin = {engine.name for engine in self.engines.all if engine.profile.plugin}
        report.batches[job.batch["status"] if job.batch else "never made"] += 1
        report.answers += len(job.output)
        report.answers_by_plugin += sum(note["backend"] in with_plugin for note in notes)
        report.table_rows += len(job.output) if job.joined else 0
        report.packed_rows += sum("packed" in note for note in notes)
        report.errors += len(job.errors)

    def complain(self, breach):
        self._report.breaches.append(breach)
        self.say(f"    BREACH {breach[:1000]}")

    def say(self, text):
        print(f"{time.strftime('%T')} {text}", flush=True)
