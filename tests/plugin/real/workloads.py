"""Engines and traffic, each drawn from a seed."""

import os
import random
from dataclasses import replace

from slackwater_vllm.settings import PluginSettings
from tests.plugin.real.building import BLOCK, HAS_PAUSE, HAS_QUEUE_LIMITS, RELEASE, Ask, Setup

SEEDS = range(int(os.environ.get("TEST_PLUGIN_SEEDS", 8)))
IMAGES = {"image_tokens": 64, "tokens": 64}
WINDOWS, RECURRENT = {"groups": ("full", "window", "window")}, {"groups": ("full", "recurrent")}
KINDS = {
    "plain": {},
    "seeds": {"tokens": 192},
    "adapters": {"adapters": 1},
    "more_adapters": {"adapters": 2},
    "drafts": {"drafts": 3},
    "eagle": {"drafts": 2, "drafter": "eagle"},
    "images": IMAGES,
    "whole_images": IMAGES | {"whole_images": True},
    "windows": WINDOWS,
    "gemma": WINDOWS | IMAGES | {"whole_images": True},
    "recurrent": RECURRENT,
    "recurrent_drafts": RECURRENT | {"drafts": 2},
    "connector": {"connector": True},
    "unknown": {"unknown_setting": True},
    "unchunked": {"chunked": False, "tokens": 192},
    "pooling": {"pooling": True},
    "encoder": {"pooling": True, "chunked": False, "caching": False, "groups": (), "tokens": 192},
}
# A mixture takes each of these or leaves it.
_PARTS = ("adapters", "drafts", "images", "whole_images", "windows", "recurrent", "unknown")
NAMES = [*KINDS, "mixture", "another_mixture"]


def draw(kind, seed, batch_share=0.6):
    rng = random.Random(f"{kind}/{seed}")
    setup = _setup(rng, kind, seed)
    seconds = rng.choice([0.5, 2, 5])
    asks = [_ask(rng, setup, f"r{n}", seconds, rng.random() < batch_share) for n in range(30)]
    for n in range(rng.choice([0, 0, 3]) if batch_share else 0):
        settings = PluginSettings(
            batch_priority=rng.choice([1, 8, 11, 100]),
            slowdown=rng.choice([None, 1.0, 1.25, 3.0]),
            ttft_seconds=rng.choice([None, 0.001, 0.5]),
            tpot_seconds=rng.choice([None, 0.001, 0.1]),
            slice_tokens=rng.choice([None, 1, 20]),
            long_prompt_tokens=rng.choice([None, 40]),
            passing_seconds=rng.choice([0, 0.1, 10]),
        )
        asks.append(Ask(f"s{n}", (1,), 1, at=rng.uniform(0, seconds), settings=settings))
    pauses = [
        (rng.uniform(0, seconds), rng.choice(["PAUSED_NEW", "PAUSED_ALL"]), rng.uniform(0, 0.3))
        for _ in range(rng.choice([0, 0, 2]) if HAS_PAUSE else 0)
    ]
    return setup, asks, pauses


def _setup(rng, kind, seed):
    setup = Setup(
        asynchronous=bool(seed & 1),
        policy="fcfs" if seed & 2 else "priority",
        new_runner=bool(seed & 4) or Setup.new_runner,
        slots=rng.choice([2, 4, 12]),
        tokens=rng.choice([32, 128]),
        caching=rng.random() < 0.8,
    )
    for part in [kind] if kind in KINDS else [part for part in _PARTS if rng.random() < 0.35]:
        setup = replace(setup, **KINDS[part])
    # The stock scheduler itself hangs or stops if it has to cache recurrent state beside these.
    unaligned = setup.whole_images or (RELEASE < (0, 32) and (setup.image_tokens or setup.drafts))
    if "recurrent" in setup.groups and unaligned:
        setup = replace(setup, caching=False)
    if HAS_QUEUE_LIMITS and rng.random() < 0.3:
        limits = rng.choice([(12, None), (None, 400), (20, 800)])
        setup = replace(setup, queued_requests=limits[0], queued_tokens=limits[1])
    # An encoder keeps no KV, and has one block.
    return replace(setup, blocks=rng.choice([16, 24, 80]) * len(setup.groups) or 1)


def _ask(rng, setup, name, seconds, is_batch):
    at = 0.0 if is_batch and rng.random() < 0.5 else rng.uniform(0, seconds)
    prefix = (rng.randrange(3),) * rng.choice([0, 0, 32, 64])
    prompt = (
        *prefix,
        *(rng.randrange(1000) for _ in range(rng.choice([1, *2 * [rng.randint(1, 80)]]))),
    )
    images, offset = [], rng.choice([0, 5])
    while setup.image_tokens and rng.random() < 0.7:
        length = rng.choice([8, 40, 60])
        if offset + length <= len(prompt):
            images.append((offset, length))
            offset += length
    has_grammar = not setup.pooling and rng.random() < 0.2
    return Ask(
        name,
        prompt,
        answer_tokens=rng.choice([1, 2, 10, 30]),
        priority=rng.choice([8, 10, 10, 12] if is_batch else [0, 0, 0, -1, 3]),
        at=at,
        adapter=rng.randrange(4) if setup.adapters else 0,
        grammar_at=at + rng.uniform(0.001, 0.3) if has_grammar else None,
        abort_at=at + rng.uniform(0.001, 1) if rng.random() < 0.15 else None,
        images=tuple(images),
        offloaded=(len(prompt) - 1) // BLOCK * BLOCK * (rng.random() < 0.6),
        seed=1 if setup.tokens > 150 and is_batch and rng.random() < 0.5 else None,
    )
