import pytest
from openai.types import ErrorObject

from app.inputs.reading import ENDPOINTS, engine_path
from workers.engines.vllm.failures import (
    Failure,
    FailureKind,
    check_answer,
    check_whole,
    from_reply,
)


def nested(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "reply", "kind"),
    [
        (400, nested("temperature must be non-negative"), FailureKind.REJECTED),
        (422, nested("bad media URL"), FailureKind.REJECTED),
        (413, "<html>too large</html>", FailureKind.REJECTED),
        (501, nested("not implemented"), FailureKind.REJECTED),
        (404, {"detail": "Not Found"}, FailureKind.REJECTED),
        (404, nested("Response with id 'x' not found."), FailureKind.REJECTED),
        (404, "default backend - 404", FailureKind.REJECTED),
        (302, "", FailureKind.REJECTED),
        (401, {"error": "Unauthorized"}, FailureKind.REJECTED),
        (502, "Bad Gateway", FailureKind.DECLINED),
        (429, "", FailureKind.DECLINED),
        (503, nested("queue is full"), FailureKind.DECLINED),
        (408, "", FailureKind.FAULT),
        (500, nested("EngineCore died"), FailureKind.FAULT),
        (504, [], FailureKind.FAULT),
    ],
)
def test_each_reply_has_its_kind_and_an_openai_shaped_body(status, reply, kind):
    failure = from_reply(status, reply)
    assert failure.kind is kind
    assert failure.body["error"].keys() == {"message", "type", "param", "code"}
    assert ErrorObject.model_validate(failure.body["error"]).message


def test_vllms_own_error_body_is_kept():
    reply = nested("bad", type="BadRequestError", param="n", code=400)
    assert from_reply(400, reply).body == {"error": reply["error"] | {"code": "400"}}


def test_a_late_502_means_that_the_engine_died_under_the_request():
    assert from_reply(502, "Bad Gateway", seconds=8).kind is FailureKind.FAULT


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (
            {"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]},
            FailureKind.DECLINED,
        ),
        ({"choices": [{"finish_reason": "error"}]}, FailureKind.FAULT),
        ({"object": "response", "status": "cancelled"}, FailureKind.DECLINED),
        ({"object": "response", "status": "failed"}, FailureKind.FAULT),
        (nested("bad schema", code=400), FailureKind.REJECTED),
        (nested("full", code=503), FailureKind.DECLINED),
        (nested("who knows", code="strange"), FailureKind.FAULT),
        ("<html>Please log in</html>", FailureKind.FAULT),
    ],
)
def test_a_200_is_not_always_an_answer(reply, kind):
    with pytest.raises(Failure) as raised:
        check_answer(reply)
    assert raised.value.kind is kind


CUT = {"message": {"content": "Hal"}, "text": "Hal", "finish_reason": None}


@pytest.mark.parametrize("endpoint", ENDPOINTS)
@pytest.mark.parametrize(
    "reply",
    [
        {},
        {"message": "maintenance"},
        {"choices": [], "data": [], "results": []},
        {"choices": [CUT | {"finish_reason": "stop"}, CUT]},
        {"choices": [{"finish_reason": "stop"}], "data": [{"id": "a-model"}], "results": [1]},
        {"object": "response", "status": "in_progress", "output": []},
    ],
)
def test_a_success_has_the_shape_of_its_routes_answer_and_is_finished(endpoint, reply):
    with pytest.raises(Failure) as raised:
        check_whole(engine_path(endpoint, {}), reply)
    assert raised.value.kind is FailureKind.FAULT


def test_a_truncated_response_is_an_answer():
    reply = {"object": "response", "status": "incomplete", "error": None}
    assert check_answer(reply) is reply
