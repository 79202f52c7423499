"""The README's table, and the list of vLLM's fields, against a real vLLM."""

import json
import re
import subprocess
import sys

import fsspec
import httpx2
import jsonschema
import pandas
import pyarrow.parquet
import pytest
from pydantic import BaseModel, Field

from slackwater import list_batches, submit_batch, submit_table
from slackwater._shared.requests.fields import FIELDS
from tests.support.manual import blocks
from tests.support.servers import S3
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
        answers_equal_direct_ones(stack, vllm_url, names)

        options = {"response_format": names["Ticket"], "temperature": 0, "max_output_tokens": 60}
        (response,) = submit_batch(["It broke."], endpoint="/v1/responses", **options).results()
        assert isinstance(response.parsed, names["Ticket"]), response
        (result,) = submit_batch(["Hi"], n=2, logprobs=True, max_tokens=3).results()
    assert len(result.choices) == 2 and result.logprobs["content"][0]["logprob"] <= 0
    assert result.usage["prompt_tokens"] > 1


def answers_equal_direct_ones(stack, vllm_url, names):
    class Bare(BaseModel):
        urgent: bool = False

    class Described(BaseModel):
        urgent: bool = Field(False, description="True if work or money was lost.")

    prompt_tokens = []
    for shape in (names["Ticket"], Bare, Described):
        options = {"response_format": shape, "temperature": 0, "max_tokens": 60}
        job = submit_table(names["tickets"], "Classify: {text}", **options)
        requests = stack.http.get(f"/v1/files/{job.wait().batch['input_file_id']}/content").text
        for line, result in zip(requests.splitlines(), job.results(), strict=True):
            body = json.loads(line)["body"]
            url = f"{vllm_url}/v1/chat/completions"
            direct = httpx2.post(url, json=body, timeout=60, trust_env=False).json()
            assert result.text == direct["choices"][0]["message"]["content"]
            assert list(json.loads(result.text)) == list(shape.model_fields)
        prompt_tokens.append(result.usage["prompt_tokens"])
    assert prompt_tokens[2] > prompt_tokens[1] + 10


def test_a_backfill_goes_from_parquet_to_parquet(vllm_embed_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pandas.DataFrame({"text": ["tides", "bread", "tides"]}).to_parquet("notes.parquet")
    flags = f"--endpoint /v1/embeddings --backend {vllm_embed_url} --data-dir data"
    run_apart(f"run notes.parquet --prompt {{text}} {flags} -o vectors.parquet")
    first, second, third = pandas.read_parquet("vectors.parquet")["embedding"]
    assert first.shape == (384,) and first.dtype == "float32"
    assert first @ third == pytest.approx(1, abs=1e-3) and first @ second < 0.8


def test_one_command_takes_a_folder_in_a_bucket_to_a_table_of_valid_rows(
    vllm_url, tmp_path, monkeypatch
):
    kinds = {"enum": ["bug", "billing", "question", "praise"]}
    # The grammar ignores `not`, and left to itself the model gives the same label twice.
    twice = [{"properties": {n: {"const": k} for n in ("first", "second")}} for k in kinds["enum"]]
    schema = {"type": "object", "properties": {"first": kinds, "second": kinds}}
    schema["not"] = {"anyOf": twice}
    (schema_file := tmp_path / "labels.json").write_text(json.dumps(schema))
    texts = ["The printer is on fire.", "I was charged twice.", "Thanks!", "Where is my invoice?"]
    tickets = pyarrow.table({"day": ["mon", "mon", "tue", "tue"], "text": texts})

    with S3() as s3, Stack(tmp_path, vllm_url) as stack:
        variables = s3.env | {"AWS_EC2_METADATA_DISABLED": "true", "SLACKWATER_URL": stack.url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        bucket, root = fsspec.url_to_fs(url := s3.new_folder(), skip_instance_cache=True)
        pyarrow.parquet.write_to_dataset(tickets, f"{root}/in", ["day"], filesystem=bucket)
        command = [sys.executable, "-m", "slackwater", "submit", f"{url}/in", "-o", f"{url}/out/"]
        command += ["--prompt", "Label this ticket: {text}", "--schema", schema_file]
        command += ["--param", "temperature=0", "--param", "seed=1", "--max-tokens", "40"]
        subprocess.run(
            [*command, "--until-valid", "20"], env=clean_environment(**variables), check=True
        )
        bucket.invalidate_cache()
        rows = pyarrow.parquet.read_table(f"{root}/out", filesystem=bucket).to_pylist()
        *retries, original = list_batches()

    assert original.invalid and retries[-1].total == original.failed and not retries[0].failed
    assert [{"day": row["day"], "text": row["text"]} for row in rows] == tickets.to_pylist()
    for row in rows:
        assert row["error"] is None
        jsonschema.validate({name: row[name] for name in ("first", "second")}, schema)


def run_apart(line):
    command = [sys.executable, "-m", "slackwater", *line.split()]
    subprocess.run(command, env=clean_environment(), check=True)


def test_the_fields_of_each_route_are_vllm_s(vllm_url, vllm_embed_url):
    harmless = FIELDS["/v1/rerank"] & FIELDS["/v1/completions"] & FIELDS["/v1/responses"]
    for url, route, classes in [
        (vllm_url, "/v1/chat/completions", "ChatCompletionRequest"),
        (vllm_url, "/v1/completions", "CompletionRequest"),
        (vllm_url, "/v1/responses", "ResponsesRequest"),
        (vllm_embed_url, "/v1/embeddings", r"Embedding\w+Request"),
        (vllm_embed_url, "/v1/score", r"Score\w+Request"),
        (vllm_embed_url, "/v1/rerank", "RerankRequest"),
    ]:
        described = httpx2.get(f"{url}/openapi.json", timeout=60, trust_env=False).json()
        schemas = described["components"]["schemas"].items()
        read = {
            f for name, one in schemas if re.fullmatch(classes, name) for f in one["properties"]
        }
        assert read | harmless == FIELDS[route] - {"return_documents"}, route
