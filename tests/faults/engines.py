"""The simulated backends of a run, and the record of what reached them."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from http.client import HTTPException
from itertools import count

from bench.engine.profiles import CPU, H100
from bench.engine.server.tokenizer import decode
from tests.faults import proxy
from tests.faults.jobs import CHAT, MODEL, QUICK_MODEL, TAG
from tests.support.engine import SimEngine
from tests.support.stack import free_port

# Long steps and few slots: requests are open when a fault strikes, and cost next to no CPU.
_SLEEPY = replace(CPU, step_seconds=0.08, prefill_token_seconds=0.0002, max_sequences=12)
# Two more engines have a model of their own, and give the many answers that a run has to check.
_QUICK = replace(H100, step_seconds=0.03, max_sequences=96)
_FIRST_ENGINES = [
    (_SLEEPY, MODEL),
    (_SLEEPY, MODEL),
    (replace(_SLEEPY, plugin=True), MODEL),
    (_QUICK, QUICK_MODEL),
    (replace(_QUICK, plugin=True), QUICK_MODEL),
]


@dataclass(frozen=True)
class Sighting:
    backend: str
    request_id: str
    custom_id: str | None
    """None for a control request."""
    priority: int | None
    broken: bool


class Engine(SimEngine):
    name = ""
    in_trouble = False
    replaced = False
    _proxy_reply = None

    def answer_all_with(self, reply):
        """As a proxy would, which passes the other routes. None ends that."""
        self._turned_away, self._proxy_reply = set(), reply

    def _fault(self, seen):
        if not (reply := self._proxy_reply):
            blocked = proxy.firewall(seen)
            return super()._fault(seen) if blocked is None else blocked
        # Only the try that meets the end of an outage can be taken for the line's own failure.
        seen.disconnected = not self._turned_away.issuperset(_custom_ids(seen))
        self._turned_away.update(_custom_ids(seen))
        return reply()

    def stall(self):
        """Like a stopped process, it answers nothing at all until the returned event is set."""
        over = threading.Event()
        self._loop.call_soon_threadsafe(over.wait)
        return over

    def chat(self):
        """A person's request, for which batch work is closed."""
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 8,
        }
        with suppress(OSError, HTTPException):
            self.answer(CHAT, body)


class Engines:
    def __init__(self):
        self.all = []
        self._names = (f"gpu{number}" for number in count(1))

    def __enter__(self):
        for profile, model in _FIRST_ENGINES:
            self.add(profile, model)
        return self

    def __exit__(self, *_):
        for engine in self.all:
            engine.stop()

    def add(self, profile, model):
        engine = Engine(profile, model, free_port())
        engine.name = next(self._names)
        self.all.append(engine.start())
        return engine

    @property
    def ports(self):
        return {engine.port for engine in self.all}

    def busy(self):
        """The healthy ones that are working on a line."""
        return [
            engine
            for engine in self.all
            if not engine.in_trouble and any(map(_custom_ids, engine.open))
        ]

    def open_lines(self):
        return {line for engine in self.all for seen in engine.open for line in _custom_ids(seen)}

    def sightings(self):
        return [
            Sighting(
                engine.name,
                seen.headers.get("x-request-id"),
                custom_id,
                seen.priority,
                seen.disconnected,
            )
            for engine in self.all
            for seen in engine.requests
            for custom_id in _custom_ids(seen) or [None]
        ]


def _custom_ids(seen):
    """A table's embeddings come many to a request."""
    prompt = seen.body.get("prompt")
    return TAG.findall(decode(prompt) if isinstance(prompt, list) else seen.raw.decode())
