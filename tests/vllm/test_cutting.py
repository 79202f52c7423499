"""Cuts against a small model of vLLM's detokenizer, with every kind of token and grouping."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.engines.vllm.assembly import Leg
from workers.engines.vllm.cutting import Cut, find_cut, is_own_text
from workers.engines.vllm.shaping import COMPLETIONS

PIECES = [b"a", b"b", b"ab", b" a", b" ", b"\xe2", b"\x82", b"\xac", b"a\xe2", b"\xac b", b"<end>"]
SPECIAL = PIECES.index(b"<end>")
PROMPT = [0, 3, 1]


def spoken(ids):
    return b"".join(PIECES[one] for one in ids if one != SPECIAL).decode(errors="replace")


async def detokenize(ids):
    """Keeps special tokens, and drops a first space as SentencePiece does."""
    return b"".join(PIECES[one] for one in ids).decode(errors="replace").removeprefix(" ")


def stream(chunks, held_back):
    leg, text, sent = Leg(COMPLETIONS), "", 0
    for chunk in chunks:
        for count in range(1, len(chunk) + 1):
            so_far = spoken(leg.ids + chunk[:count])
            text = text if so_far.endswith("\ufffd") else so_far
        upto = max(sent, len(text) - held_back)
        leg.add(
            {"choices": [{"text": text[sent:upto], "token_ids": chunk, "prompt_token_ids": PROMPT}]}
        )
        sent = upto
    return leg


tokens = st.sampled_from([[0], [1], [2], [3], [4], [5, 6, 7], [8, 6, 9], [SPECIAL], [5], [7]])


@st.composite
def chunked(draw):
    ids = [one for run in draw(st.lists(tokens, min_size=1, max_size=12)) for one in run]
    chunks = []
    while ids:
        size = draw(st.integers(1, 4))
        chunks.append(ids[:size])
        ids = ids[size:]
    return chunks[: draw(st.integers(1, len(chunks)))]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(chunked(), st.lists(st.text("ab €", min_size=1, max_size=4), max_size=2), st.booleans())
def test_a_cut_has_its_exact_text_and_nothing_reaches_across_it(chunks, stops, stop_is_included):
    held_back = max(map(len, stops)) - 1 if stops and not stop_is_included else 0
    leg = stream(chunks, held_back)
    cut = asyncio.run(find_cut(leg, stops, detokenize))
    assert cut.text == spoken(leg.ids[: cut.tokens])
    assert not cut.text.endswith("\ufffd")
    assert not any(cut.text.endswith(stop[:n]) for stop in stops for n in range(1, len(stop)))


async def test_a_cut_gives_up_only_what_it_must():
    leg = stream([[3], [0], [1], [5], [6]], held_back=0)
    assert (await find_cut(leg, [], detokenize)).tokens == 3
    leg = stream([[3], [1], [1], [0], [1], [4]], held_back=2)
    assert (await find_cut(leg, ["aab"], detokenize)).text == " abb"


async def test_a_cut_keeps_nothing_that_a_parser_has_held_back_or_taken_out():
    leg = stream([[1], [0], [0]], held_back=1)
    assert await find_cut(leg, [], detokenize) == Cut(2, "ba")
    leg = stream([[1], [2], [0], [0]], held_back=0)
    leg.texts[1] = ""
    assert await find_cut(leg, [], detokenize) == Cut(1, "b")


async def test_text_that_is_not_from_the_legs_tokens_is_noticed():
    leg = stream([[3], [SPECIAL], [1]], held_back=0)
    assert await is_own_text(leg, detokenize)
    leg.texts[0] = spoken(PROMPT) + leg.texts[0]
    assert not await is_own_text(leg, detokenize)
