"""What must hold after any run. Each check yields a sentence for each breach that it finds."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from urllib.error import HTTPError

import pytest

from tests.faults import proxy
from tests.faults.engines import Sighting
from tests.faults.jobs import EMBEDDINGS, LONG_WINDOW, PRIORITIES, Job
from tests.support.calls import comparable, text_of
from tests.support.engine import SimEngine

_ATTEMPTS = 5
_REJECTIONS = 2
_UNFINISHED = {"cancelled": "batch_cancelled", "expired": "batch_expired"}


@dataclass
class Evidence:
    jobs: list[Job]
    sightings: list[Sighting]
    cancels: dict[str, bool]
    """For each batch that somebody tried to cancel, whether the service agreed."""
    listed: list[str]
    """The ids of all batches, as the service lists them."""
    report: dict
    """The total of the impact report, without flex requests."""


def breaches(evidence):
    found = [*each_batch_exists_once(evidence), *priority_is_within_the_class(evidence)]
    found += report_equals_files(evidence)
    sent = {(seen.backend, seen.request_id, seen.custom_id) for seen in evidence.sightings}
    broken = Counter(seen.custom_id for seen in evidence.sightings if seen.broken)
    with SimEngine() as reference:
        for job in evidence.jobs:
            if not job.collected:
                found.append(f"{job.name} never ended: {job.batch}")
                continue
            found += [
                f"{job.name} ({job.batch['id']}): {breach}"
                for check in (
                    ends_as_asked(job, evidence.cancels),
                    each_line_is_there_once(job),
                    counts_equal_lines(job),
                    early_results_stand(job),
                    answers_are_the_engines(job, sent, reference),
                    failures_have_a_cause(job, broken, reference),
                    rows_have_their_own_answers(job),
                )
                for breach in check
            ]
    return found


def each_batch_exists_once(evidence):
    made = {job.batch["id"] for job in evidence.jobs if job.batch}
    for batch_id in made.symmetric_difference(evidence.listed):
        yield f"{batch_id} is {'not listed' if batch_id in made else 'listed, but nobody made it'}"


def report_equals_files(evidence):
    usages = [_usage(line) for job in evidence.jobs for line in job.output]
    in_files = {
        "answers": len(usages),
        "input_tokens": sum(usage.get("prompt_tokens", 0) for usage in usages),
        "output_tokens": sum(usage.get("completion_tokens", 0) for usage in usages),
    }
    for name, count in in_files.items():
        if evidence.report[name] != count:
            yield f"The report has {evidence.report[name]} {name}, and the files have {count}"


def priority_is_within_the_class(evidence):
    allowed = {
        custom_id: max(PRIORITIES[job.queue_class], body.get("priority", 0))
        for job in evidence.jobs
        for custom_id, body in job.bodies.items()
    }
    for seen in evidence.sightings:
        least = allowed[seen.custom_id] if seen.custom_id else min(PRIORITIES.values())
        if seen.priority is None or seen.priority < least:
            yield f"{seen.custom_id or 'A probe'} had priority {seen.priority}, and not {least}"


def ends_as_asked(job, cancels):
    status, cancelled = job.batch["status"], cancels.get(job.batch["id"], False)
    possible = {"completed"} if job.window == LONG_WINDOW else {"completed", "expired"}
    if status not in ({"cancelled"} if cancelled else possible):
        yield f"it is {status}, and was {'' if cancelled else 'not '}cancelled"


def each_line_is_there_once(job):
    due = list(job.bodies) if job.batch["in_progress_at"] else []
    reported = Counter(line["custom_id"] for line in job.output + job.errors)
    for custom_id in {*due, *reported}:
        if reported[custom_id] != (custom_id in job.bodies and bool(due)):
            yield f"{custom_id} has {reported[custom_id]} lines"
    positions = {custom_id: position for position, custom_id in enumerate(due)}
    for lines in (job.output, job.errors):
        order = [positions.get(line["custom_id"], -1) for line in lines]
        if order != sorted(order):
            yield "a result file is not in the order of the input"


def counts_equal_lines(job):
    good, bad = len(job.output), len(job.errors)
    counts = job.batch["request_counts"]
    if counts != {"total": good + bad, "completed": good, "failed": bad}:
        yield f"it counts {counts}, and has {good} answers and {bad} errors"
    tokens = sum(_usage(line).get("total_tokens", 0) for line in job.output)
    if job.batch["usage"]["total_tokens"] != tokens:
        yield f"it counts {job.batch['usage']['total_tokens']} tokens, and its lines {tokens}"
    for before, after in pairwise(job.polls):
        if any(after[name] < before[name] for name in before):
            yield f"its counts went back from {before} to {after}"


def early_results_stand(job):
    final = {line["custom_id"]: line for line in job.output + job.errors}
    for line in job.feed:
        if final.pop(line["custom_id"], None) != line:
            yield f"{line['custom_id']} was read early, and then changed or came again"


def answers_are_the_engines(job, sent, reference):
    for line in job.output:
        custom_id, response = line["custom_id"], line["response"] or {}
        if custom_id not in job.bodies:
            continue
        real = _real_reply(reference, job, custom_id)
        reported = response.get("status_code"), comparable(response.get("body", {}))
        if "packed" in line["slackwater"]:
            # The engine counted the tokens of the whole pack, and this row has a share of them.
            reported = reported[0], reported[1] | {"usage": real[1].get("usage")}
        if reported != real or real[0] != 200:
            yield f"{custom_id} has the answer {reported}, and the engine's is {real}"
        if (line["slackwater"]["backend"], response.get("request_id"), custom_id) not in sent:
            yield f"{custom_id} names a request that its backend never got"


def failures_have_a_cause(job, broken, reference):
    """A line fails if it alone is refused, its batch is ended, or its attempts are used up."""
    for line in job.errors:
        custom_id, response, error = line["custom_id"], line["response"], line["error"]
        if custom_id not in job.bodies:
            continue
        if response and response["body"].get("error", {}).get("message") == proxy.OUTAGE:
            justified = broken[custom_id] >= (
                _REJECTIONS if response["status_code"] < 429 else _ATTEMPTS
            )
        elif response:
            status, real = _real_reply(reference, job, custom_id)
            reported = response["status_code"], response["body"].get("error", {}).get("message")
            justified = status != 200 and reported == (status, real["error"]["message"])
        elif error["code"] == "request_timeout":
            justified = broken[custom_id] >= _ATTEMPTS
        else:
            justified = error["code"] == _UNFINISHED.get(job.batch["status"])
        if not justified:
            yield f"{custom_id} failed without cause: {response or error}"


def rows_have_their_own_answers(job):
    if not (job.table and job.output):
        return
    if [{"id": row["id"], "text": row["text"]} for row in job.joined] != job.table:
        yield "its table came back with other rows"
    replies = {line["custom_id"]: line["response"]["body"] for line in job.output}
    for row in job.joined:
        reply = replies.get(row["id"])
        if reply is None:
            is_right = row["error"] and row.get("answer") is None and row.get("embedding") is None
        elif job.endpoint == EMBEDDINGS:
            # A table holds vectors as float32.
            is_right = row["embedding"] == pytest.approx(reply["data"][0]["embedding"], abs=1e-6)
        else:
            is_right = row["answer"] == text_of(reply)
        if not is_right:
            yield f"the row {row} has not the outcome of its line, {reply}"


def _usage(line):
    return (line["response"] or {}).get("body", {}).get("usage", {})


def _real_reply(reference, job, custom_id):
    """What an undisturbed backend says to the line as its user wrote it."""
    body = job.bodies[custom_id]
    if proxy.MARKUP in json.dumps(body):
        return proxy.BLOCKED[0], {"error": {"message": proxy.BLOCKED[1]}}
    reference.model = body["model"]
    try:
        return 200, comparable(reference.answer(job.endpoint, body))
    except HTTPError as refusal:
        with refusal:
            return refusal.code, json.load(refusal)
