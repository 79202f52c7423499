"""The whole service, killed and robbed of its backend in the middle of one batch."""

from dataclasses import replace

from bench.engine import H100
from tests.support.engine import SimEngine
from tests.support.stack import Stack, chat_lines, wait_until


def test_no_line_is_lost_or_doubled_by_kill_9_or_a_restart_of_the_backend(tmp_path):
    lines = chat_lines(150, max_tokens=24, temperature=0)
    with (
        SimEngine(replace(H100, max_sequences=8), slowness=2) as engine,
        Stack(tmp_path, engine.url) as stack,
    ):
        batch_id = stack.submit(lines)

        def completed():
            return stack.batch(batch_id)["request_counts"]["completed"]

        wait_until(lambda: completed() >= 10 and engine.open, describe=stack.log)
        saved = completed()
        stack.kill()
        stack.start()
        assert saved <= completed() < len(lines)

        saved = completed()
        wait_until(lambda: completed() > saved and engine.open, describe=stack.log)
        engine.stop()
        stack.wait(batch_id, until=lambda batch: "backend_down" in str(batch["slackwater"]))
        assert completed() < len(lines)
        engine.slowness = 0.1
        engine.start()

        batch = stack.wait(batch_id)
        assert batch["request_counts"] == {"total": 150, "completed": 150, "failed": 0}
        assert stack.http.get("/slackwater/v1/report").json()["total"]["answers"] == 150
        results = stack.lines(batch_id)
        answers = {line["custom_id"]: line["response"]["body"]["choices"] for line in results}
        assert len(results) == len(answers) == len(lines)
        for line in lines:
            assert answers[line["custom_id"]] == engine.answer(line["url"], line["body"])["choices"]
