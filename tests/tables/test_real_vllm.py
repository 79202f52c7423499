"""The README's table, and the list of vLLM's fields, against a real vLLM."""

import subprocess
import sys

import httpx2
import pandas
import pytest

from slackwater import submit_batch
from slackwater._params import ENGINE_FIELDS
from tests.support.manual import blocks
from tests.support.stack import Stack, clean_environment

pytestmark = pytest.mark.real_vllm


def test_the_readme_s_table_and_the_parts_of_a_result(vllm_url, tmp_path, monkeypatch):
    with Stack(tmp_path, vllm_url) as stack:
        monkeypatch.setenv("SLACKWATER_URL", stack.url)
        (example,) = (code for _, code in blocks("README.md") if "submit_table(" in code)
        exec(example, names := {})
        labelled, job = names["labelled"], names["job"]
        assert labelled["error"].isna().all() and labelled["urgent"].notna().all()
        assert [result.reused for result in job.results()] == [True, False]

        options = {"response_format": names["Ticket"], "temperature": 0, "max_output_tokens": 60}
        (response,) = submit_batch(["It broke."], endpoint="/v1/responses", **options).results()
        assert isinstance(response.parsed, names["Ticket"]), response
        (result,) = submit_batch(["Hi"], n=2, logprobs=True, max_tokens=3).results()
    assert len(result.choices) == 2 and result.logprobs["content"][0]["logprob"] <= 0
    assert result.usage["prompt_tokens"] > 1


def test_a_backfill_goes_from_parquet_to_parquet(vllm_embed_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pandas.DataFrame({"text": ["tides", "bread", "tides"]}).to_parquet("notes.parquet")
    flags = f"--endpoint /v1/embeddings --backend {vllm_embed_url} --data-dir data"
    run_apart(f"run notes.parquet --prompt {{text}} {flags} -o vectors.parquet")
    first, second, third = pandas.read_parquet("vectors.parquet")["embedding"]
    assert first.shape == (384,) and first.dtype == "float32"
    assert first @ third == pytest.approx(1, abs=1e-3) and first @ second < 0.8


def run_apart(line):
    command = [sys.executable, "-m", "slackwater", *line.split()]
    subprocess.run(command, env=clean_environment(), check=True)


def test_no_field_of_vllm_s_gets_a_warning(vllm_url, vllm_embed_url):
    fields = set()
    for url, name in [(vllm_url, "ChatCompletion"), (vllm_embed_url, "EmbeddingCompletion")]:
        described = httpx2.get(f"{url}/openapi.json", timeout=60, trust_env=False).json()
        fields |= set(described["components"]["schemas"][f"{name}Request"]["properties"])
    assert "max_tokens" in fields and fields <= ENGINE_FIELDS
