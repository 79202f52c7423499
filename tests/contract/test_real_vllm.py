import json
import re

import httpx2
import pytest
from click.testing import CliRunner

from slackwater._cli import main
from tests.support.policy import CONTRACT, As, chat_line, ok
from tests.support.stack import Stack, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]

BRIEF = """
backends: {"*": {max_num_seqs: 4}}
evidence:
  max_slowdown: 1000
  min_harvest: 0
  workload:
    chats: 10
    chat_prompt_tokens: 48
    chat_output_tokens: 4
    batch_prompt_tokens: 48
    batch_output_tokens: 4
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory, vllm_url):
    with Stack(tmp_path_factory.mktemp("real"), vllm_url) as running:
        yield running


def test_vllm_takes_the_classes_default_length_and_the_tenants_salt(stack):
    api = As(stack.http)
    limits = "classes: {batch: {priority: 10, limits: {default_max_tokens: 3}}}"
    ok(api.apply(limits))
    batch = stack.wait(stack.submit([chat_line(0, ignore_eos=True)]), seconds=300)
    assert (batch["request_counts"]["completed"], batch["usage"]["output_tokens"]) == (1, 3)


def test_one_tenant_finds_nothing_of_another_s_in_the_prefix_cache(vllm_url, tmp_path):
    def hits():
        page = httpx2.get(f"{vllm_url}/metrics", trust_env=False).text
        return float(re.search(r"^vllm:prefix_cache_hits_total.* (\S+)$", page, re.M)[1])

    def ask(key):
        body = {"model": "test-model", "prompt": f"{tmp_path} secret. " * 8, "max_tokens": 1}
        before = hits()
        ok(stack.http.post("/v1/completions", json=body, headers=key, timeout=100))
        return hits() - before

    operator = "an-operator-s-long-key"
    with Stack(tmp_path, vllm_url, env={"SLACKWATER_OPERATOR_KEY": operator}) as stack:
        stack.http.headers["Authorization"] = f"Bearer {operator}"
        made = [stack.http.post("/slackwater/v1/keys", json={"name": n, "tenant": n}) for n in "ab"]
        a, b = ({"Authorization": f"Bearer {ok(reply)['secret']}"} for reply in made)
        wait_until(lambda: ok(stack.http.get("/v1/models"))["data"])
        # The first call for a model comes with a probe, whose requests share their prompt.
        ok(stack.http.post("/v1/completions", json={"model": "test-model", "prompt": "Hi"}))
        assert [ask(key) > 0 for key in (a, b, a)] == [False, False, True]


def test_validation_measures_a_real_server(stack, vllm_url, tmp_path):
    path = tmp_path / "brief.yaml"
    path.write_text(BRIEF)
    words = ["contract", "validate", str(path), "--backend", vllm_url, "--url", stack.url, "--json"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["engine"] == f"the server at {vllm_url}"
    assert all(check["candidate"] > 0 and check["live"] > 0 for check in report["checks"][:4])

    ok(As(stack.http).apply(BRIEF))
    assert ok(stack.http.get(CONTRACT))["report"] == report
