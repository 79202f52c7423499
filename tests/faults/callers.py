"""Flex callers. Each must get its own whole answer, or an error on which it can try again."""

import json
import threading
from collections import Counter
from itertools import count
from random import Random

import httpx2

from tests.faults.jobs import CHAT, MODEL, PRIORITIES, QUICK_MODEL
from tests.support.calls import chat, text_of
from tests.support.engine import SimEngine

_AT_ONCE = 4
_REST_SECONDS = 0.5
# Longer than a dead dispatcher's lease and the longest outage together.
_HANG_SECONDS = 180
_RETRYABLE = {429, 502, 503, 504}


class Callers:
    def __init__(self, urls, seed, complain):
        self.outcomes = Counter()
        self._urls, self._complain = urls, complain
        self._numbers, self._enough = count(), threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_calling, args=(Random(f"{seed} {n}"),), daemon=True)
            for n in range(_AT_ONCE)
        ]

    def __enter__(self):
        self._references = {model: SimEngine(model=model).start() for model in (MODEL, QUICK_MODEL)}
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stop_calling()
        for engine in self._references.values():
            engine.stop()

    def stop_calling(self):
        self._enough.set()

    @property
    def done(self):
        return not any(thread.is_alive() for thread in self._threads)

    def _keep_calling(self, random):
        with httpx2.Client(timeout=_HANG_SECONDS, trust_env=False) as http:
            while not self._enough.wait(_REST_SECONDS):
                kind = random.choice([{}, {}, {"seed": 7}, {"logprobs": True}])
                model = random.choice([MODEL, QUICK_MODEL])
                body = chat(f"Flex {next(self._numbers)}", model=model, max_tokens=12, **kind)
                headers = {"X-Slackwater-Class": random.choice(list(PRIORITIES))}
                url, stream = random.choice(self._urls) + CHAT, random.random() < 0.5
                try:
                    reply = http.post(url, json=body | {"stream": stream}, headers=headers)
                except httpx2.TimeoutException:
                    self._complain(f"A flex caller hung on {body}")
                except httpx2.TransportError:
                    self.outcomes["disconnected"] += 1
                else:
                    whole = text_of(self._references[model].answer(CHAT, body))
                    outcome = judge(reply.status_code, reply.text, whole)
                    self.outcomes[outcome] += 1
                    if outcome == "wrong":
                        self._complain(f"{body} got {reply.status_code} {reply.text}, not {whole}")


def judge(status, text, whole):
    """Return `answered`, `retryable` or `wrong`."""
    if status != 200:
        return "retryable" if status in _RETRYABLE and "error" in json.loads(text) else "wrong"
    if text.startswith("{"):
        return "answered" if text_of(json.loads(text)) == whole else "wrong"
    *chunks, last = [line[6:] for line in text.splitlines() if line.startswith("data: ")] or [""]
    choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
    said = "".join(choice["delta"].get("content") or "" for choice in choices)
    if last == "[DONE]":
        return "answered" if said == whole else "wrong"
    return "retryable" if last.startswith('{"error"') and whole.startswith(said) else "wrong"
