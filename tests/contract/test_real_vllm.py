import re

import httpx2
import pytest

from tests.support.policy import As, chat_line, ok
from tests.support.stack import Stack, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]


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
        assert [ask(key) > 0 for key in (a, b, a)] == [False, False, True]
