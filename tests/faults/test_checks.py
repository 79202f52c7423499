"""Each check objects to the damage that it is there for, and to nothing in a sound record."""

import copy
import json
from dataclasses import replace

import pytest

from tests.faults import proxy
from tests.faults.callers import judge
from tests.faults.checks import Evidence, breaches
from tests.faults.engines import Sighting
from tests.faults.jobs import CHAT, MODEL, Job
from tests.support.calls import text_of
from tests.support.engine import SimEngine


def line(custom_id, status=None, body=None, code=None):
    response = status and {"status_code": status, "request_id": f"for {custom_id}", "body": body}
    return {
        "custom_id": custom_id,
        "response": response,
        "error": code and {"code": code, "message": ""},
        "slackwater": {"backend": "gpu1"},
    }


@pytest.fixture(scope="module")
def sound():
    """A cancelled batch: two answers, a refusal, five broken attempts, and a line never run."""
    bodies = {
        f"1.{n}": {"model": MODEL, "messages": [{"role": "user", "content": f"[1.{n}]"}]}
        for n in range(5)
    }
    bodies["1.1"]["priority"] = 30
    bodies["1.2"]["temperature"] = -1
    job = Job("job-1", CHAT, "batch", bodies, collected=True)
    with SimEngine() as engine:
        job.output = [line(name, 200, engine.answer(CHAT, bodies[name])) for name in ("1.0", "1.1")]
    refusal = {"error": {"message": "temperature must be non-negative, got -1.0."}}
    job.errors = [
        line("1.2", 400, refusal),
        line("1.3", code="request_timeout"),
        line("1.4", code="batch_cancelled"),
    ]
    job.feed = copy.deepcopy(job.output[:1])
    job.polls = [{"completed": 0}, {"completed": 2}]
    job.batch = {
        "id": "batch_1",
        "status": "cancelled",
        "in_progress_at": 1,
        "request_counts": {"total": 5, "completed": 2, "failed": 3},
        "usage": {"total_tokens": sum(body(job, n)["usage"]["total_tokens"] for n in (0, 1))},
    }
    sightings = [
        Sighting("gpu1", "probe", None, 10, False),
        Sighting("gpu1", "for 1.0", "1.0", 10, False),
        Sighting("gpu1", "for 1.1", "1.1", 30, False),
        *[Sighting("gpu1", "for 1.3", "1.3", 10, True)] * 5,
    ]
    job.table = [{"id": name, "text": f"[{name}]"} for name in bodies]
    answers = [text_of(body(job, 0)), text_of(body(job, 1)), None, None, None]
    job.joined = [
        row | {"answer": answer, "error": None if answer else "It failed."}
        for row, answer in zip(job.table, answers, strict=True)
    ]
    report = {"answers": 2}
    for ours, theirs in (("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")):
        report[ours] = sum(body(job, n)["usage"][theirs] for n in (0, 1))
    return Evidence([job], sightings, {"batch_1": True}, ["batch_1"], report)


def body(job, number):
    return job.output[number]["response"]["body"]


def swap_answers(_, job):
    first, second = body(job, 0), body(job, 1)
    first["choices"], second["choices"] = second["choices"], first["choices"]


def drop_a_character(_, job):
    message = body(job, 1)["choices"][0]["message"]
    message["content"] = message["content"][:-1]


def spend_a_line_in_an_outage(_, job):
    job.errors[2] = line("1.4", 404, {"error": {"message": proxy.OUTAGE}})


def send_at(number, priority):
    def damage(evidence, _):
        evidence.sightings[number] = replace(evidence.sightings[number], priority=priority)

    return damage


DAMAGE = {
    "1.1 has 0 lines": lambda _, job: job.output.pop(),
    "1.1 has 2 lines": lambda _, job: job.output.append(job.output[1]),
    "1.0 has 2 lines": lambda _, job: job.errors.insert(0, line("1.0", code="batch_cancelled")),
    "9.9 has 1 lines": lambda _, job: job.errors.append(line("9.9", code="batch_cancelled")),
    "1.4 has 1 lines": lambda _, job: job.batch.update(in_progress_at=None),
    "not in the order of the input": lambda _, job: job.errors.reverse(),
    "1.0 has the answer": swap_answers,
    "1.1 has the answer": drop_a_character,
    "its backend never got": lambda _, job: job.output[1]["slackwater"].update(backend="gpu2"),
    "A probe had priority 0": send_at(0, 0),
    "1.0 had priority 9": send_at(1, 9),
    "1.0 had priority None": send_at(1, None),
    "1.1 had priority 10": send_at(2, 10),
    "has 2 answers and 3 errors": lambda _, job: job.batch["request_counts"].update(completed=3),
    "it counts 1 tokens": lambda _, job: job.batch["usage"].update(total_tokens=1),
    "its counts went back": lambda _, job: job.polls.reverse(),
    "1.0 was read early": lambda _, job: job.feed[0]["response"].update(request_id="other"),
    "changed or came again": lambda _, job: job.feed.append(job.feed[0]),
    "1.2 failed without cause": lambda _, job: job.bodies["1.2"].pop("temperature"),
    "1.3 failed without cause": lambda evidence, _: evidence.sightings.pop(),
    "1.4 failed without cause": lambda _, job: job.errors[2]["error"].update(code="batch_expired"),
    "'The proxy is out of order.'}}}": spend_a_line_in_an_outage,
    "and the engine's is (403": lambda _, job: job.bodies["1.0"].update(user=proxy.MARKUP),
    "The report has 1 answers": lambda evidence, _: evidence.report.update(answers=1),
    "has 3 output_tokens": lambda evidence, _: evidence.report.update(output_tokens=3),
    "was not cancelled": lambda evidence, _: evidence.cancels.clear(),
    "it is completed, and was cancelled": lambda _, job: job.batch.update(status="completed"),
    "batch_2 is listed, but nobody made it": lambda evidence, _: evidence.listed.append("batch_2"),
    "batch_1 is not listed": lambda evidence, _: evidence.listed.clear(),
    "came back with other rows": lambda _, job: job.joined.reverse(),
    "the row {'id': '1.1'": lambda _, job: job.joined[1].update(answer=job.joined[0]["answer"]),
    "the row {'id': '1.4'": lambda _, job: job.joined[4].update(error=None),
    "job-1 never ended": lambda _, job: setattr(job, "collected", False),
}


def test_a_sound_record_passes(sound):
    assert breaches(sound) == []


@pytest.mark.parametrize("complaint", DAMAGE)
def test_damage_is_found(sound, complaint):
    evidence = copy.deepcopy(sound)
    DAMAGE[complaint](evidence, evidence.jobs[0])
    assert complaint in "\n".join(breaches(evidence))


def _streamed(*pieces, end):
    chunks = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
    return "".join(f"data: {data}\n\n" for data in (*chunks, *end))


@pytest.mark.parametrize(
    ("status", "text", "verdict"),
    [
        (200, _streamed("a", "b", end=["[DONE]"]), "answered"),
        (200, _streamed("a", end=['{"error": {}}']), "retryable"),
        (503, '{"error": {}}', "retryable"),
        (200, _streamed("a", "a", "b", end=["[DONE]"]), "wrong"),
        (200, _streamed("a", end=["[DONE]"]), "wrong"),
        (200, _streamed("a", "b", end=[]), "wrong"),
        (200, '{"choices": [{"text": "a"}]}', "wrong"),
        (404, '{"error": {}}', "wrong"),
    ],
)
def test_a_flex_reply_is_judged(status, text, verdict):
    assert judge(status, text, "ab") == verdict
