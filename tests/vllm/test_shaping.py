import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.calls import chat
from workers.engines.vllm import shaping
from workers.engines.vllm.shaping import CHAT, COMPLETIONS, RESPONSES

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "streams"),
    [
        ({}, True),
        ({"stop": ["x"], "top_p": 0.9, "repetition_penalty": 1.1, "cache_salt": "s"}, True),
        ({"n": 1, "logprobs": False, "presence_penalty": 0, "frequency_penalty": 0.0}, True),
        ({"response_format": {"type": "text"}}, True),
        ({"response_format": {"type": "json_object"}}, True),
        ({"structured_outputs": {"regex": "a+"}}, True),
        ({"seed": 0}, True),
        ({"presence_penalty": 0.1}, True),
        ({"frequency_penalty": -0.1}, True),
        ({"min_tokens": 5}, True),
        ({"bad_words": ["two tokens"]}, True),
        ({"max_tokens": "12"}, True),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, True),
        ({"tools": [TOOL]}, False),
        ({"n": 2}, False),
        ({"logprobs": True}, False),
        ({"echo": True}, False),
        ({"return_token_ids": True}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, False),
        ({"a_field_of_next_year": 1}, False),
    ],
)
def test_only_fields_known_to_be_safe_are_streamed(fields, streams):
    body = chat("Hello") | fields
    assert shaping.may_stream(CHAT, body) == streams


@pytest.mark.parametrize("fields", [{"prompt": ["a", "b"]}, {"logprobs": 0}, {"logprobs": False}])
def test_completions_with_more_than_one_text_are_sent_whole(fields):
    body = {"model": "m", "prompt": "a", "max_tokens": 9}
    assert shaping.may_stream(COMPLETIONS, body)
    assert not shaping.may_stream(COMPLETIONS, body | fields)


@pytest.mark.parametrize(
    ("path", "body", "sequences", "max_tokens"),
    [
        (CHAT, chat("a", n=3, max_tokens=5, max_completion_tokens=7), 3, 7),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2}, 4, 16),
        (COMPLETIONS, {"prompt": [1, 2, 3]}, 1, 16),
        (RESPONSES, {"input": [{"role": "user"}, {"role": "user"}], "max_output_tokens": 9}, 1, 9),
        ("/v1/embeddings", {"input": ["a"] * 100}, 100, 0),
        ("/v1/embeddings", {"input": [[1, 2], [3]]}, 2, 0),
        ("/v1/rerank", {"query": "q", "documents": ["a", "b", "c"]}, 3, 0),
        ("/v1/score", {"text_1": "q", "text_2": ["a", "b"]}, 2, 0),
    ],
)
def test_one_line_can_be_many_sequences(path, body, sequences, max_tokens):
    size = shaping.measure(path, body)
    assert (size.sequences, size.max_tokens) == (sequences, max_tokens)


def test_an_image_is_charged_as_an_image_and_never_sent_to_tokenize():
    body = chat([IMAGE, {"type": "text", "text": "What is it?"}])
    assert 1000 < shaping.measure(CHAT, body).prompts[0] < 1100
    assert shaping.tokenizer_request(CHAT, body) is None


def test_only_a_prefix_that_the_engine_would_have_cached_counts_as_shared():
    def shared(body, before):
        [tokens] = shaping.measure(CHAT, body).prompts
        return shaping.shared_tokens(*map(shaping.prompt_bytes, (body, before)), tokens)

    rules, text = "Follow the rules. " * 200, {"type": "text", "text": "word " * 400}
    assert 850 < shared(chat(rules + "one"), chat(rules + "two")) < 910
    assert shared(chat(rules, cache_salt="a"), chat(rules, cache_salt="b")) < 10
    assert shared(chat("one " + rules), chat("two " + rules)) < 20
    assert 1000 < shared(chat([IMAGE, text]), chat([IMAGE])) < 1050


@pytest.mark.parametrize(
    ("asked", "sent"), [(15, 15), ("15", 15), (0, 10), (-5, 10), ("now", 10), ([], 10)]
)
def test_a_line_can_only_be_less_urgent_than_its_class(asked, sent):
    assert shaping.priority_for(CHAT, {"priority": asked}, 10) == sent


def test_built_in_tools_get_room_for_vllms_step_of_urgency():
    assert shaping.priority_for(RESPONSES, {"tools": [{"type": "web_search"}]}, 10) == 11
    assert shaping.priority_for(RESPONSES, {"tools": [TOOL]}, 10) == 10


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "content", "image_url"]), inner, max_size=2)
    ),
    max_leaves=4,
)
names = "messages prompt input n max_tokens stop priority tools query documents response_format"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.sampled_from(names.split()), anything, max_size=4))
def test_no_body_is_too_strange_to_be_sent(body):
    for path in (CHAT, COMPLETIONS, RESPONSES, "/v1/rerank"):
        assert shaping.measure(path, body).sequences >= 1
        assert shaping.priority_for(path, body, 10) >= 10
        assert shaping.may_stream(path, body) in (True, False)
        shaping.tokenizer_request(path, body)
