"""The batches of a run, made from its seed, and all that their users saw of them."""

import re
from dataclasses import dataclass, field

from app.ledger.results import PAGE_ROWS
from tests.faults.proxy import MARKUP

MODEL, QUICK_MODEL = "test-model", "quick-model"
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
PRIORITIES = {"review": 8, "batch": 10, "background": 20}
LONG_WINDOW = "24h"

# Each prompt begins with its line's id. So no two lines have one answer, and whatever reaches an
# engine can be traced to its line.
TAG = re.compile(r"\[(\d+\.\d+)\]")

_BULK_LINES = 1000
_QUICK_LINES = 600
_TABLE_TOKENS = 8
_KINDS = [{}] * 40 + [{"stop": ["drift."]}, {"seed": 7}, {"n": 2}] * 3
# The engine refuses one, and the proxy the other.
_KINDS += [{"temperature": -1}, {"user": MARKUP}]


@dataclass
class Job:
    name: str
    endpoint: str
    queue_class: str
    bodies: dict[str, dict]
    """By `custom_id`, in file order."""
    window: str = LONG_WINDOW
    cancel_once_started: bool = False
    table: list[dict] | None = None
    """The rows, if the SDK makes the requests from their `text`."""

    polls: list[dict] = field(default_factory=list)
    """The `request_counts` of each poll."""
    feed: list[dict] = field(default_factory=list)
    """The results that were read while it ran."""
    batch: dict | None = None
    """As it was last seen."""
    output: list[dict] = field(default_factory=list)
    errors: list[dict] = field(default_factory=list)
    joined: list[dict] | None = None
    """The table with its answers, as the SDK gave it back."""
    collected: bool = False

    @property
    def is_bulk(self):
        return len(self.bodies) >= _BULK_LINES

    def lines(self):
        return [
            {"custom_id": custom_id, "method": "POST", "url": self.endpoint, "body": body}
            for custom_id, body in self.bodies.items()
        ]

    def table_options(self):
        """What all of its bodies have in common."""
        first = next(iter(self.bodies.values()))
        return {name: value for name, value in first.items() if name not in ("input", "messages")}

    def with_own_ids(self, lines):
        """The SDK names a table's requests by their position alone."""
        if self.table is None:
            return list(lines)
        return [line | {"custom_id": self.table[int(line["custom_id"])]["id"]} for line in lines]


def ordinary_job(number, random):
    endpoint = random.choice([CHAT] * 4 + [COMPLETIONS, EMBEDDINGS])
    job = _job(number, random, endpoint, random.randint(2, 16))
    if random.random() < 0.1:
        job.window = f"{random.randint(3, 15)}s"
    return job


def quick_job(number, random):
    endpoint = random.choice([CHAT] * 4 + [COMPLETIONS, EMBEDDINGS])
    job = _job(number, random, endpoint, _QUICK_LINES)
    for body in job.bodies.values():
        body["model"] = QUICK_MODEL
    return job


def table_job(number, random):
    model, endpoint = random.choice([MODEL, QUICK_MODEL]), random.choice([CHAT, EMBEDDINGS])
    # In a lower class, few tables would get a turn between the faults.
    job = Job(f"job-{number}", endpoint, "review", {}, table=[])
    for row in range(random.randint(2, 16 if model == MODEL else 100)):
        custom_id = f"{number}.{row}"
        # The proxy refuses a whole pack of embeddings for one such row.
        text = f"[{custom_id}] Is the tide out?" + (MARKUP if random.random() < 0.03 else "")
        job.table.append({"id": custom_id, "text": text})
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": _TABLE_TOKENS}
        body = chat | {"temperature": 0} if endpoint == CHAT else {"input": text}
        job.bodies[custom_id] = {"model": model, **body}
    return job


def bulk_job(number, random, status):
    """Long enough to be caught in this status. Few of its lines get to run."""
    # An ingest of more than a page writes twice, so that a fault can come between.
    has_two_pages = status == "validating" and random.random() < 0.3
    job = _job(number, random, CHAT, PAGE_ROWS + 1 if has_two_pages else _BULK_LINES)
    if status == "finalizing":
        job.window = "2s"
    else:
        job.cancel_once_started = True
    return job


def _job(number, random, endpoint, count):
    ids = [f"{number}.{line}" for line in range(count)]
    bodies = {custom_id: _body(random, endpoint, custom_id) for custom_id in ids}
    return Job(f"job-{number}", endpoint, random.choice(list(PRIORITIES)), bodies)


def _body(random, endpoint, custom_id):
    text = f"[{custom_id}]" + " When does the tide turn?" * random.choice([1, 1, 1, 8])
    body = {"model": MODEL}
    if random.random() < 0.2:
        body["priority"] = random.choice([-5, 0, 30])
    if endpoint == EMBEDDINGS:
        return body | {"input": text}
    prompt = {"messages": [{"role": "user", "content": text}]}
    body |= prompt if endpoint == CHAT else {"prompt": text}
    return body | {"max_tokens": random.randint(4, 16), "temperature": 0} | random.choice(_KINDS)
