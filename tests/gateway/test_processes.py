import openai
from click.testing import CliRunner

from bench import gateway_overhead
from bench.engine import CPU
from tests.support.engine import SimEngine
from tests.support.stack import Stack, chat_lines, wait_until


def test_the_dispatcher_hears_of_chat_that_comes_through_serves_gateway(tmp_path):
    with (
        SimEngine(CPU) as engine,
        Stack(tmp_path, engine.url, gateway=True) as stack,
        openai.OpenAI(base_url=f"{stack.gateway_url}/v1", api_key="none") as client,
    ):
        stack.submit(chat_lines(200, max_tokens=500, ignore_eos=True))
        wait_until(lambda: 10 in engine.priorities, describe=stack.log)
        [line] = chat_lines(1)
        expected = engine.answer(line["url"], line["body"])["choices"][0]["message"]["content"]

        def is_heard():
            chunks = client.chat.completions.create(**line["body"], stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
            [backend] = stack.http.get("/slackwater/v1/backends").json()["data"]
            return backend["figures"].get("sight") == "gateway"

        wait_until(is_heard, describe=stack.log)
        assert stack.stop() == 0
        assert "Traceback" not in stack.log()


def test_the_overhead_benchmark_drives_the_gateway_command():
    result = CliRunner().invoke(gateway_overhead.main, ["--requests", "20"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "first token, p50" in result.output and "Redis carried 0 " not in result.output
