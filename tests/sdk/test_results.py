import base64
import struct

import pandas as pd
import pytest

from slackwater import Problem
from slackwater._shared.results.result import overlay, parse_result
from slackwater._shared.tables.saving import save_lines
from slackwater._shared.text import printable


def line(body, status=200, custom_id="a", index=0):
    return {
        "custom_id": custom_id,
        "response": {"status_code": status, "body": body},
        "error": None,
        "slackwater": {"index": index},
    }


def chat(text, **where):
    return line({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}, **where)


def rejected(**where):
    return line({"error": {"message": "Too long.", "code": None}}, 400, **where)


def test_the_text_of_a_response_leaves_out_its_reasoning():
    output = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
    ]
    result = parse_result(line({"object": "response", "status": "incomplete", "output": output}))
    assert (result.text, result.finish_reason) == ("Hi", "length")


@pytest.mark.parametrize(
    "vector", [[0.5, -2.0], base64.b64encode(struct.pack("<2f", 0.5, -2.0)).decode()]
)
def test_an_embedding_is_a_list_of_floats_however_it_was_encoded(vector):
    assert parse_result(line({"data": [{"embedding": vector}]})).embedding == [0.5, -2.0]


def test_every_input_has_its_vector():
    result = parse_result(line({"data": [{"embedding": [1.0]}, {"embedding": [2.0]}]}))
    assert (result.embedding, result.embeddings) == ([1.0], [[1.0], [2.0]])


def packed_line(packed, **encoding):
    made = line({"data": [{"embedding": base64.b64encode(bytes.fromhex(packed)).decode()}]})
    return made | {"slackwater": encoding}


@pytest.mark.parametrize(
    ("packed", "encoding"),
    [
        ("3f000000c0000000", {"endianness": "big"}),
        ("003800c0", {"embed_dtype": "float16"}),
        ("003f00c0", {"embed_dtype": "bfloat16", "endianness": "native"}),
        ("3f00c000", {"embed_dtype": "bfloat16", "endianness": "big"}),
    ],
)
def test_a_packed_vector_is_read_as_its_request_asked(packed, encoding):
    assert parse_result(packed_line(packed, **encoding)).embedding == [0.5, -2.0]


def test_a_vector_that_cannot_be_decoded_is_not_guessed_at():
    with pytest.warns(UserWarning, match="fp8_e4m3"):
        assert parse_result(packed_line("30c030c0", embed_dtype="fp8_e4m3")).embedding is None


def test_both_kinds_of_failure_have_an_error():
    expired = {"custom_id": "a", "response": None, "error": {"code": "late", "message": "Late."}}
    assert parse_result(expired).error == Problem("late", "Late.")
    assert parse_result(rejected()).error == Problem("http_400", "Too long.")


def test_results_make_a_data_frame():
    frame = pd.DataFrame(map(parse_result, [chat("Hi"), rejected(custom_id="b")]))
    assert list(frame.custom_id) == ["a", "b"]
    assert list(frame[frame.error.isna()].text) == ["Hi"]


def test_merging_takes_the_retry_unless_that_would_lose_an_answer():
    originals = [
        chat("kept", custom_id="a", index=0),
        rejected(custom_id="b", index=1),
        chat("cut sho", custom_id="c", index=2),
    ]
    retries = [chat("mended", custom_id="b", index=0), rejected(custom_id="c", index=1)]
    merged = list(overlay(iter(originals), iter(retries)))
    assert [parse_result(row).text for row in merged] == ["kept", "mended", "cut sho"]
    assert [row["slackwater"]["index"] for row in merged] == [0, 1, 2]


def test_a_download_that_fails_leaves_the_old_file(tmp_path):
    def broken():
        yield chat("Hi")
        raise ConnectionError

    path = tmp_path / "out.jsonl"
    path.write_text("old")
    with pytest.raises(ConnectionError):
        save_lines(broken(), path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.jsonl", "old")]


def test_text_from_elsewhere_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\r\n\u202e") == r"é\x1b[2J\r\n\u202e"
