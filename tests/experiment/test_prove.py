"""`slackwater prove` against the whole service."""

import json
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from sqlalchemy import update

from app.experiment.models import Proof
from app.fleet.registry import register
from slackwater._cli.proof_page import page
from slackwater._cli.slowdown import verdict
from tests.support.dispatching import Rig
from tests.support.engine import SimEngine
from tests.support.history import measured
from tests.support.policy import ok, refused
from tests.support.stack import Stack, clean_environment, wait_until

PROOFS = "/slackwater/v1/proofs"
SHORT = "evidence: {workload: {chat_output_tokens: 8, batch_output_tokens: 12}}"
# Windows are a few times as long as an answer, so short answers give a real interval sooner.
TOKENS, RATE = 4, 1.0


def started_earlier(http, services, seconds=300):
    proof = ok(http.post(PROOFS, json={}))
    with services.db.write() as session:
        session.execute(update(Proof).values(began_at=Proof.began_at - seconds))
    return f"{PROOFS}/{proof['id']}"


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("cost", "said"),
    [(1.1, "Within the bound."), (1.5, "Beyond the bound."), (1.24, "No verdict: too few chats")],
)
def test_the_verdict_is_plain_and_the_page_keeps_a_name_harmless(http, services, cost, said):
    register(services.db, "a=http://a.invalid")
    measured(services.db, cost)
    proof = ok(http.get(started_earlier(http, services)))
    (found,) = proof["backends"]
    assert verdict(found).startswith(said)
    assert bool(found["more_seconds"]) == said.startswith("No")
    assert (found["clocks"], len(found["schedule"])) == (["gateway"], 10)
    found["name"] = "<script>"
    assert said in page(proof) and "<svg" in page(proof) and "<script>" not in page(proof)


def test_a_proof_that_cannot_run_is_refused(http, services):
    assert "No backend" in refused(http.post(PROOFS, json={}), 409, "conflict")
    register(services.db, "a=http://a.invalid")
    assert "'24h'" in refused(http.post(PROOFS, json={"duration": "ten"}), 400, None)
    assert http.post(PROOFS, json={"backend": "b"}).status_code == 404
    assert http.post(PROOFS, json={"chats_per_second": 1000}).status_code == 400
    path = started_earlier(http, services)
    assert "Another proof" in refused(http.post(PROOFS, json={}), 409, "conflict")
    assert not ok(http.post(f"{path}/stop"))["running"]
    assert not ok(http.post(f"{path}/renew"))["running"]
    assert ok(http.post(PROOFS, json={}))["running"]


def test_a_proof_whose_client_has_died_stops_its_work(http, services):
    with SimEngine(hang=True) as engine, Rig(services, engine) as rig:
        ok(http.post(PROOFS, json={"chats_per_second": 20}))
        rig.start()
        rig.until(lambda: {seen.priority for seen in engine.open} == {10, None})
        with services.db.write() as session:
            session.execute(update(Proof).values(renewed_until=Proof.renewed_until - 31))
        rig.running.result(30)
        wait_until(lambda: not engine.open)


@pytest.mark.slow
def test_an_interrupted_proof_reports_what_it_has_and_leaves_nothing_running(tmp_path):
    (contract := tmp_path / "contract.yaml").write_text(SHORT)
    with SimEngine() as engine, Stack(tmp_path, engine.url, "--contract", contract) as stack:
        words = [sys.executable, "-m", "slackwater", "prove", "--rate", "10", "--json"]
        env = clean_environment(SLACKWATER_URL=stack.url)
        with subprocess.Popen(words, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as client:
            try:
                report = "/slackwater/v1/report"
                wait_until(
                    lambda: any(
                        b["slowdown"]["blocks"] for b in ok(stack.http.get(report))["backends"]
                    )
                )
            finally:
                client.send_signal(signal.SIGINT)
            proof = json.loads(client.communicate(timeout=30)[0])
        (found,) = proof["backends"]
        assert (client.returncode, proof["running"], found["clocks"]) == (3, False, ["client"])
        assert found["control_chats"] and found["tokens_per_second"] and found["more_seconds"]
        assert "No verdict" in (tmp_path / "slackwater-proof.html").read_text()

        def backend():
            return ok(stack.http.get("/slackwater/v1/backends"))["data"][0]

        wait_until(lambda: not engine.open and not backend()["figures"]["open_sequences"])
        assert backend()["state"] == "active"


def chat_until(stop, url, timings):
    """A client that has nothing in common with the service's."""
    rng = random.Random(0)

    def chat(number):
        messages = [{"role": "user", "content": f"Count on from {number}."}]
        body = {
            "model": "test-model",
            "messages": messages,
            "max_tokens": TOKENS,
            "ignore_eos": True,
        }
        sent_at = time.time()
        with http.stream(
            "POST", f"{url}/v1/chat/completions", json=body | {"stream": True}
        ) as reply:
            times = [time.time() for line in reply.iter_lines() if line.startswith("data: {")]
        timings.append((sent_at, (times[-1] - times[0]) / (TOKENS - 1)))

    with httpx2.Client(timeout=60, trust_env=False) as http, ThreadPoolExecutor(16) as pool:
        while not stop.wait(rng.expovariate(RATE)):
            pool.submit(chat, rng.randrange(1000))


@pytest.mark.real_vllm
@pytest.mark.timeout(700)
def test_on_a_real_engine_it_agrees_with_an_independent_client(tmp_path, vllm_url):
    sizes = f"chat_prompt_tokens: 6, chat_output_tokens: {TOKENS}, batch_prompt_tokens: 16"
    contract = tmp_path / "contract.yaml"
    contract.write_text(f"evidence: {{workload: {{{sizes}, batch_output_tokens: {TOKENS}}}}}")
    stop, timings = threading.Event(), []
    with Stack(tmp_path, vllm_url, "--contract", contract) as stack, ThreadPoolExecutor() as pool:
        chatting = pool.submit(chat_until, stop, vllm_url, timings)
        try:
            proof = ok(stack.http.post(PROOFS, json={"duration": "9m", "chats_per_second": RATE}))
            while proof["running"] and not proof["backends"][0]["tpot_p50"]:
                time.sleep(1)
                proof = ok(stack.http.post(f"{PROOFS}/{proof['id']}/renew"))
        finally:
            stop.set()
        chatting.result()
    (found,) = proof["backends"]
    pairs = []
    for block in found["schedule"]:
        pairs.append(arms := ([], []))
        for sent_at, tpot in timings:
            window, into = divmod(sent_at - block["start"], block["window_seconds"])
            last = block["window_seconds"] - block["guard_seconds"]
            if window in (0, 1) and block["settle_seconds"] <= into < last:
                arms[window != block["control"]].append(tpot)

    def ratio(some):
        control, batch = ([tpot for pair in some for tpot in pair[arm]] for arm in (0, 1))
        return statistics.median(batch) / statistics.median(control)

    rng = random.Random(0)
    draws = sorted(ratio(rng.choices(pairs, k=len(pairs))) for _ in range(400))
    print(
        f"The client has {ratio(pairs)} in {draws[10], draws[-10]}, and prove {found['tpot_p50']}"
    )
    assert found["tpot_p50"], found
    assert draws[10] <= found["tpot_p50"]["high"] and found["tpot_p50"]["low"] <= draws[-10]
