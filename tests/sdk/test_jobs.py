"""The SDK against the real service, with the simulated engine behind it."""

import asyncio
import gzip
import io
import json
import pickle

import pytest

from slackwater import (
    BatchFailedError,
    SlackwaterError,
    get_batch,
    get_batch_async,
    submit_batch,
    submit_batch_async,
)
from tests.support.stack import jsonl, wait_until

pytestmark = pytest.mark.usefixtures("stack")


def answer(engine, prompt):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4}
    reply = engine.answer("/v1/chat/completions", {"model": "test-model", **body})
    return reply["choices"][0]["message"]["content"]


def test_prompts_come_back_answered_in_order_with_the_failures(engine, capsys):
    prompts = ["one", "poison", "three"]
    job = submit_batch(iter(prompts), queue_class="background", max_tokens=4)
    status = job.wait()

    assert (status.state, status.completed, status.failed) == ("completed", 2, 1)
    assert [(problem.message, problem.count) for problem in status.errors] == [("Poisoned.", 1)]
    assert [(r.custom_id, r.text, r.error and r.error.message) for r in job.results()] == [
        ("0", answer(engine, "one"), None),
        ("1", None, "Poisoned."),
        ("2", answer(engine, "three"), None),
    ]
    assert [result.custom_id for result in job.results(start=2)] == ["2"]
    assert {seen.priority for seen in engine.requests if b"three" in seen.raw} == {20}
    assert f"{job.id} completed 3/3, 1 failed, 2 truncated\n" in capsys.readouterr().err


def test_the_route_of_a_compressed_file_is_found_and_every_page_is_read(monkeypatch):
    monkeypatch.setattr("slackwater._http.lines.PAGE_LINES", 4)
    body = {"model": "test-model", "input": "tide"}
    lines = [{"custom_id": n, "url": "/v1/embeddings", "body": body} for n in range(11)]
    results = list(submit_batch(io.BytesIO(gzip.compress(jsonl(lines)))).results())
    assert [result.custom_id for result in results] == [str(n) for n in range(11)]
    assert all(result.embedding for result in results)


def test_an_invalid_file_raises_with_its_lines():
    job = submit_batch(io.BytesIO(b"nonsense\n" * 130), endpoint="/v1/chat/completions")
    with pytest.raises(BatchFailedError, match=r"(?s)line 1: .*line 100: .*130 problems") as raised:
        job.wait()
    assert pickle.loads(pickle.dumps(raised.value)).status.errors[0].line == 1
    with pytest.raises(BatchFailedError):
        list(job.results())


def test_a_batch_in_which_everything_failed_says_so(caplog):
    job = submit_batch(["poison"] * 3)
    with pytest.raises(BatchFailedError, match=r"EVERY request failed:\n  3 x Poisoned"):
        job.wait()
    assert [result.error.message for result in job.results()] == ["Poisoned."] * 3
    assert "EVERY request failed" in caplog.text


def test_a_refusal_gives_the_reason_and_leaves_no_upload(stack):
    before = {file.id for file in stack.openai.files.list(purpose="batch")}
    with pytest.raises(SlackwaterError, match="background") as raised:
        submit_batch(["one"], queue_class="urgent")
    assert raised.value.status_code == 400
    assert {file.id for file in stack.openai.files.list(purpose="batch")} == before


def test_a_name_attaches_a_second_run_but_never_to_other_requests():
    job = submit_batch(["one"], name="a name/with?odd&signs", max_tokens=1)
    assert submit_batch(["one"], name="a name/with?odd&signs", max_tokens=1).id == job.id
    assert get_batch("a name/with?odd&signs").id == get_batch(job.id).id == job.id
    assert pickle.loads(pickle.dumps(job)).wait().completed == 1
    other = submit_batch(["two"], name="a name/with?odd&signs", max_tokens=1)
    assert get_batch("a name/with?odd&signs").id == other.id != job.id
    assert other.wait().completed == 1 and job.status().name is None
    with pytest.raises(SlackwaterError, match="No batch has the id or name 'batch_7'"):
        get_batch("batch_7")


def test_a_job_is_paused_extended_cancelled_and_retried(engine):
    engine.hang = True
    job = submit_batch(["one", "two"], completion_window="1h", max_tokens=4)
    wait_until(lambda: engine.open)
    with pytest.raises(TimeoutError, match="still in_progress"):
        job.wait(timeout=0.1)
    assert list(job.results(wait=False)) == []
    assert job.pause().paused
    assert not job.resume().paused
    batch = job.extend("2h").batch
    assert batch["expires_at"] - batch["created_at"] == 7200

    job.cancel()
    assert job.wait().state == "cancelled"
    assert {result.error.code for result in job.results()} == {"batch_cancelled"}
    engine.hang = False
    assert [result.text for result in job.retry().results()] == [
        answer(engine, prompt) for prompt in ["one", "two"]
    ]


def test_a_chain_of_retries_merges_into_the_original_order(engine, tmp_path):
    prompts = ["poison", "two", "poison too"]
    job = submit_batch(prompts, max_tokens=4)
    job.wait()
    second = job.retry()
    with pytest.raises(BatchFailedError):
        second.wait()
    engine.intercept = None
    third = second.retry()

    assert [r.text for r in third.results(merged=True)] == [answer(engine, p) for p in prompts]
    third.save(tmp_path / "all.jsonl", merged=True)
    saved = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert [line["slackwater"]["index"] for line in saved] == [0, 1, 2]


async def test_jobs_run_side_by_side_under_asyncio(engine):
    async def run(word):
        async def prompts():
            yield word
            yield "poison"

        job = await submit_batch_async(prompts(), name=f"async {word}", max_tokens=4)
        assert (await job.wait(progress=False)).failed == 1
        again = await get_batch_async(f"async {word}")
        return [result.text async for result in again.results()]

    assert await asyncio.gather(run("ebb"), run("flood")) == [
        [answer(engine, word), None] for word in ["ebb", "flood"]
    ]
