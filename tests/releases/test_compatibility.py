"""The two promises to users, against the code of each release as git has it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bench.engine import H100
from slackwater import get_batch
from tests.support.dispatching import is_line
from tests.support.engine import SimEngine, chatting
from tests.support.stack import Stack, chat_lines, clean_environment, wait_until

pytestmark = pytest.mark.slow

RELEASES = ["f203fbe", "e2ff893"]
CHECKOUT = Path(__file__).parents[2]
CONTRACT = "bound:\n  slowdown: 1.5\nresume: true  # as ever\n"

PROGRAM = """
import asyncio, os, slackwater
assert slackwater.__file__.startswith(os.environ["PYTHONPATH"].split(":")[0])

job = slackwater.submit_batch(["One", "Two"], name="old", max_tokens=4, queue_class="background")
job.wait(progress=False)
assert (job.status().state, job.status().completed) == ("completed", 2)
assert slackwater.get_batch(job.id).status().name == "old"

bodies = [{"messages": [{"role": "user", "content": "Hi"}], "temperature": t} for t in (0, -1)]
mixed = slackwater.submit_batch(bodies, max_tokens=4)
mixed.wait(progress=False)
assert [bool(row.error) for row in mixed.results()] == [False, True]
assert mixed.retry().id != mixed.id

async def embed():
    vectors = await slackwater.submit_batch_async(["a"], endpoint="/v1/embeddings")
    await vectors.wait(progress=False)
    return [row.embedding async for row in vectors.results()]

assert asyncio.run(embed())[0]
for row in job.results():
    print(row.text)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The variables under which Python imports that release."""
    folder = tmp_path_factory.mktemp("release")
    git = ["git", "-C", CHECKOUT]
    shallow = subprocess.run([*git, "rev-parse", "--is-shallow-repository"], capture_output=True)
    if shallow.stdout != b"false\n":
        pytest.skip("needs the repository's history")
    archive = subprocess.check_output([*git, "archive", request.param])
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": f"{folder}:{folder}/plugin"}


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.both_stacks
def test_what_a_release_stored_in_mid_batch_opens_and_finishes(
    release, tmp_path, scaled_out, request
):
    state = request.getfixturevalue("servers").new_state() if scaled_out else {}
    (contract := tmp_path / "contract.yaml").write_text(CONTRACT)
    lines = chat_lines(24, temperature=0)
    with SimEngine() as engine:
        engine.stalls = lambda seen: b"about 2" in seen.raw
        with Stack(tmp_path, engine.url, "--contract", contract, env=state | release) as old:
            ended = old.wait(old.submit(lines[:2]))
            ended_lines = old.lines(ended["id"])
            batch_id = old.submit(lines)
            old.wait(batch_id, lambda batch: batch["request_counts"]["completed"] >= 2)
            stored = old.http.get("/slackwater/v1/contract").json()
            assert "retry_max_tokens" not in ended["slackwater"], "it has to be the release's code"
        engine.stalls = None
        with Stack(tmp_path, engine.url, env=state) as new:
            assert new.wait(batch_id)["status"] == "completed"
            assert [
                (line["custom_id"], text_of(line["response"]["body"]))
                for line in new.lines(batch_id)
            ] == [
                (line["custom_id"], text_of(engine.answer(line["url"], line["body"])))
                for line in lines
            ]
            assert new.lines(ended["id"]) == ended_lines
            assert new.batch(ended["id"])["usage"] == ended["usage"]
            found = new.http.get("/dashboard/batches", params={"search": "UPLOAD"}).json()["data"]
            assert [batch["id"] for batch in found] == [batch_id, ended["id"]]
            live = new.http.get("/slackwater/v1/contract").json()
            assert (live["version"], live["document"]["bound"]["slowdown"]) == (
                stored["version"],
                1.5,
            )
            assert live["document"]["requests"]["cache_salt"] == "per_tenant"
            assert live["text"] == CONTRACT.replace("resume", "# resume")
            # Nothing says which weights gave its answers.
            again = new.submit(lines[:2], slackwater={"reuse_from": ended["id"]})
            assert new.wait(again)["slackwater"]["reused"] == 0


def test_answers_that_a_release_had_paused_end_whole(release, tmp_path):
    lines = chat_lines(6, temperature=0, max_tokens=600, ignore_eos=True)
    with SimEngine(replace(H100, max_sequences=8), slowness=10) as engine:
        with Stack(tmp_path, engine.url, env=release) as old:
            batch_id = old.submit(lines)
            wait_until(lambda: sum(map(is_line, engine.open)) == 6, 90, old.log)
            with chatting(engine.url, users=6, tokens=20):
                wait_until(
                    lambda: any(is_line(seen) and seen.disconnected for seen in engine.requests)
                )
                old.kill()
        engine.slowness = 0
        with Stack(tmp_path, engine.url) as new:
            assert new.wait(batch_id)["status"] == "completed"
            assert [text_of(line["response"]["body"]) for line in new.lines(batch_id)] == [
                text_of(engine.answer(line["url"], line["body"])) for line in lines
            ]


TABLES = """
from slackwater import submit_table
rows = [{"text": text, "tags": [text]} for text in "abc"]
wide = [{f"a_long_column_name_{n}": 0 for n in range(30)} | row for row in rows]
jobs = [
    submit_table(rows, "Say {text}", name="text", max_tokens=2),
    submit_table(rows, "Say {tags}", name="lists", max_tokens=2),
    submit_table(wide, lambda row: row["text"], name="wide", max_tokens=2),
]
for job in jobs:
    job.wait(progress=False)
"""


@pytest.mark.parametrize("release", ["e2ff893"], indirect=True)
def test_a_release_s_tables_and_names_give_no_wrong_answer(release, tmp_path, monkeypatch):
    with SimEngine() as engine:
        with Stack(tmp_path, engine.url, env=release) as old:
            env = clean_environment(SLACKWATER_URL=old.url, **release)
            subprocess.run([sys.executable, "-c", TABLES], env=env, cwd=tmp_path, check=True)
        engine.requests.clear()
        with Stack(tmp_path, engine.url) as new:
            monkeypatch.setenv("SLACKWATER_URL", new.url)
            exec(TABLES, made := {})
            assert not engine.requests and all(len(job.to_table()) == 3 for job in made["jobs"])
            for name, table in [("text", "rows"), ("wide", "wide")]:
                assert len(get_batch(name).to_table(made[table])) == 3
            for name, table in [("text", "rows"), ("lists", "rows"), ("wide", "wide")]:
                with pytest.raises(ValueError, match="Pass the table as it was"):
                    get_batch(name).to_table(made[table][::-1])
            engine.card = {"root": "/models/newer"}
            exec(TABLES, again := {})
            assert not {job.id for job in made["jobs"]} & {job.id for job in again["jobs"]}
            assert sum(map(is_line, engine.requests)) == 9


def test_a_releases_sdk_and_commands_work_against_this_server(release, tmp_path):
    with SimEngine() as engine, Stack(tmp_path, engine.url) as service:

        def python(*arguments):
            env = clean_environment(SLACKWATER_URL=service.url, **release)
            return subprocess.check_output(
                [sys.executable, *arguments], env=env, cwd=tmp_path, text=True
            )

        bodies = [
            {
                "model": engine.model,
                "messages": [{"role": "user", "content": text}],
                "max_tokens": 4,
            }
            for text in ("One", "Two")
        ]
        assert python("-c", PROGRAM).splitlines() == [
            text_of(engine.answer("/v1/chat/completions", body)) for body in bodies
        ]
        assert "completed" in python("-m", "slackwater", "list")
        assert "background" in python("-m", "slackwater", "contract", "show")
