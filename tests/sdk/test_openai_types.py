import openai
import pytest
from openai import types
from openai.types.chat import ChatCompletion
from openai.types.uploads import UploadPart

from tests.sdk.conformance import CHAT, ROUTES, check_batch, check_route, exact
from tests.support.stack import chat_lines, jsonl, wait_until


@pytest.mark.parametrize("endpoint", ROUTES)
def test_answers_and_rejections(stack, endpoint):
    check_route(stack, endpoint)


def test_a_batch_in_each_state(stack, engine):
    engine.hang = True
    cancelled = stack.submit(chat_lines(1))
    exact(types.Batch, stack.batch(cancelled))
    wait_until(lambda: engine.open)
    exact(types.Batch, stack.batch(cancelled))
    exact(types.Batch, stack.http.post(f"/v1/batches/{cancelled}/cancel").json())
    expired = stack.submit(chat_lines(1), completion_window="2s")
    failed = stack.submit(b"oops", endpoint=CHAT)

    ended = [check_batch(stack, id, ChatCompletion)[0] for id in (cancelled, expired, failed)]
    assert [batch.status for batch in ended] == ["cancelled", "expired", "failed"]


def test_uploads_lists_deletions_and_refusals(stack):
    raw, content = stack.openai.with_raw_response, jsonl(chat_lines(1))

    def reply(kind, response):
        return exact(kind, response.http_response.json())

    def begin():
        options = {"filename": "a.jsonl", "mime_type": "application/jsonl", "purpose": "batch"}
        return reply(types.Upload, raw.uploads.create(bytes=len(content), **options))

    assert reply(types.Upload, raw.uploads.cancel(begin().id)).status == "cancelled"
    upload = begin()
    part = reply(UploadPart, raw.uploads.parts.create(upload.id, data=content))
    file = reply(types.Upload, raw.uploads.complete(upload.id, part_ids=[part.id])).file
    stack.wait(stack.submit(content))

    for path, kind in [("/v1/files", types.FileObject), ("/v1/batches", types.Batch)]:
        assert [exact(kind, item) for item in stack.http.get(path).json()["data"]]
    assert reply(types.FileDeleted, raw.files.delete(file.id)).deleted
    with pytest.raises(openai.NotFoundError) as raised:
        stack.openai.files.retrieve(file.id)
    exact(types.ErrorObject, raised.value.body)
