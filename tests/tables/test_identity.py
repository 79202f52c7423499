"""No answer lands on another row, and no two requests that differ share a key."""

import json
from datetime import date

import pandas
import PIL.Image
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from app.batches.reuse import _key
from slackwater._shared.requests.inputs import Template, write_requests
from slackwater._shared.tables import matching
from slackwater._shared.tables.fingerprint import METADATA_KEY, Fingerprint
from slackwater._shared.tables.opening import open_table

seeded = settings(derandomize=True, max_examples=250, deadline=None, database=None)

# Few values, so that duplicates and look-alikes are common.
LEAVES = st.sampled_from(
    [None, "", "a", "1", "[1]", 1, 1.0, 2, True, float("nan"), date(2026, 1, 1), date(2026, 1, 2)]
)
TEXTUAL = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner),
    max_leaves=3,
)
IMAGES = [PIL.Image.new("L", (1, 1), shade) for shade in (0, 1)]
ANY = TEXTUAL | st.sampled_from([b"a", b"b", (1,), frozenset("a"), *IMAGES, (n for n in "a")])


@st.composite
def tables(draw, cells):
    """A table, and the same with its rows reordered, filtered, repeated and edited."""
    rows = draw(st.lists(st.fixed_dictionaries({"x": cells, "y": cells}), min_size=1, max_size=4))
    picked = st.lists(st.sampled_from(rows), min_size=len(rows) - 1, max_size=len(rows) + 1)
    changed = [dict(row) for row in draw(st.permutations(rows) | picked)]
    if changed and draw(st.booleans()):
        draw(st.sampled_from(changed))[draw(st.sampled_from("xy"))] = draw(cells)
    assume(changed)
    padding = {f"a_long_column_name_{n}": 0 for n in range(draw(st.sampled_from([0, 30])))}
    holder = draw(st.sampled_from([list, lambda rows: pandas.DataFrame(rows, dtype=object)]))
    return [open_table(holder([padding | row for row in table])) for table in (rows, changed)]


def sent(source, prompt=None):
    lines = []
    metadata = write_requests(source, Template.of({}, prompt), None, lines.append)
    assert all(len(value) <= 512 for value in metadata.values())
    return [json.loads(line) for line in lines], metadata.get(METADATA_KEY)


def describe(row):
    return repr([cell.tobytes() if cell in IMAGES else cell for cell in (row["x"], row["y"])])


@pytest.mark.parametrize(("prompt", "cells"), [("{x} and {y}", TEXTUAL), (describe, ANY)])
@seeded
@given(data=st.data())
def test_a_table_joins_only_if_each_row_gives_the_request_that_was_sent(prompt, cells, data):
    submitted, offered = data.draw(tables(cells))
    requests, saved = sent(submitted, prompt)
    fingerprint = Fingerprint(**json.loads(saved))
    assert fingerprint.mismatch(submitted) is None
    assert fingerprint.mismatch(offered) or sent(offered, prompt)[0] == requests


@seeded
@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=4), st.data())
def test_a_batch_of_prompts_joins_only_a_table_that_has_them_in_order(texts, data):
    rows = [{"n": n, "x": text, "y": data.draw(ANY)} for n, text in enumerate(texts)]
    requests, _ = sent(texts)
    offered = [row | {"n": n} for n, row in enumerate(data.draw(st.permutations(rows)))]
    if matching.mismatch(open_table(offered), requests, len(texts)) is None:
        assert [row["x"] for row in offered] == texts
    assert matching.mismatch(open_table([{"x": x} for x in texts]), requests, len(texts)) is None


def test_equal_prompts_do_not_tell_rows_apart_but_ids_do():
    rows = [{"id": 7, "x": "a"}, {"id": 9, "x": "a"}]
    bodies = [{"prompt": "a", "seed": row["id"]} for row in rows]
    assert "No column" in matching.mismatch(open_table(rows), sent(bodies)[0], 2)
    named, _ = sent([body | {"custom_id": body["seed"]} for body in bodies])
    assert matching.mismatch(open_table(rows), named, 2) is None
    assert "'id' are not in the same order" in matching.mismatch(open_table(rows[::-1]), named, 2)


ORDERED = st.lists(st.sampled_from("ab"), unique=True).map(lambda keys: dict.fromkeys(keys, 1))
BODIES = st.fixed_dictionaries(
    {"model": st.sampled_from("mn"), "messages": st.just([{"role": "user", "content": "a"}])},
    optional={
        "response_format": ORDERED.map(lambda fields: {"json_schema": {"properties": fields}}),
        "tools": ORDERED.map(lambda fields: [{"parameters": fields}]),
        "chat_template_kwargs": ORDERED,
        "max_tokens": st.sampled_from([1, 2]),
        "stop": st.sampled_from(["a", ["a"], ["a", "b"], "1", 1]),
    },
)
REQUESTS = st.tuples(
    st.sampled_from(["/v1/embeddings", "/v1/classify"]), BODIES, st.sampled_from("vw")
)


@seeded
@given(st.lists(REQUESTS, min_size=3, max_size=3), st.randoms())
def test_only_the_order_of_a_body_s_own_keys_may_differ_under_one_key(requests, random):
    meanings = {}
    for url, body, weights in requests:
        flipped = json.loads(json.dumps(body), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
        flipped["messages"] = body["messages"]
        for variant in (body, flipped):
            meaning = url, {name: json.dumps(value) for name, value in variant.items()}, weights
            assert meanings.setdefault(_key(url, variant, weights), meaning) == meaning
        shuffled = dict(random.sample(list(body.items()), len(body)))
        shuffled["messages"] = [{"content": "a", "role": "user"}]
        assert _key(url, shuffled, weights) == _key(url, body, weights)
