"""The guard reads URLs as text. Nothing here opens a connection."""

import pytest

from app.contract.document import Limits, RequestRules
from app.contract.guard import ENGINE_FIELDS, check_prompt, guard_body, limit_output
from app.http.errors import InvalidRequest

CHAT = "/v1/chat/completions"
CLOSED = RequestRules(cache_salt="shared")
CDN = RequestRules(media_hosts=["cdn.test", "*.images.test"], cache_salt="shared")


def chat(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def image(url):
    return chat({"type": "image_url", "image_url": {"url": url}})


SHAPES = {
    "image": image,
    "untyped image": lambda url: chat({"image_url": url}),
    "audio": lambda url: chat({"type": "audio_url", "audio_url": {"url": url}}),
    "video behind a text type": lambda url: chat({"type": "text", "uuid": "u", "video_url": url}),
    "responses": lambda url: {"input": [{"content": [{"type": "input_image", "image_url": url}]}]},
    "messages": lambda url: chat({"type": "image", "source": {"type": "url", "url": url}}),
    "rerank": lambda url: {"documents": {"content": [{"image_url": {"url": url}}]}},
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_remote_media_needs_a_listed_host_wherever_it_sits(shape):
    remote, inline = shape("https://cdn.test/a.png"), shape("data:image/png;base64,AAAA")
    with pytest.raises(InvalidRequest, match=r"cdn\.test.*media_hosts"):
        guard_body(CLOSED, "t", remote)
    assert guard_body(CDN, "t", remote) == remote
    assert guard_body(CLOSED, "t", inline) == inline


@pytest.mark.parametrize("url", ["HTTP://CDN.test:8443/a", "https://a.b.images.test?x=@y"])
def test_listed_hosts_pass(url):
    assert guard_body(CDN, "t", image(url)) == image(url)


@pytest.mark.parametrize(
    "url",
    [
        "https://cdn.test.other.test/a",
        "https://notcdn.test/a",
        "https://notimages.test/a",
        "https://cdn.test@other.test/a",
        "https://cdn.test:1@other.test/a",
        "https://other.test\\@cdn.test/a",
        "https://cdn.test\n",
        " https://cdn.test/a",
        "file:///photo.png",
        "//cdn.test/a",
    ],
)
def test_a_url_that_only_resembles_a_listed_one_is_refused(url):
    with pytest.raises(InvalidRequest) as raised:
        guard_body(CDN, "t", image(url))
    assert raised.value.body()["error"]["code"] == "media_url_not_allowed"


def test_a_star_opens_every_host_but_no_file():
    anywhere = RequestRules(media_hosts=["*"])
    assert guard_body(anywhere, "t", image("http://other.test/a"))
    with pytest.raises(InvalidRequest):
        guard_body(anywhere, "t", image("file:///photo.png"))


def test_urls_in_text_and_in_schemas_are_not_media():
    schema = {"properties": {"image_url": {"type": "string"}}, "default": {"image_url": "none"}}
    body = chat({"type": "text", "text": "see https://other.test/a.png"})
    body |= {"response_format": schema, "tools": [schema], "top_k": 3, "chat_template": None}
    assert guard_body(CLOSED, "t", body) == body


@pytest.mark.parametrize(
    ("field", "body"),
    [
        *((field, {field: {"a": 1}}) for field in sorted(ENGINE_FIELDS)),
        ("chat_template", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        ("image_embeds", chat({"image_embeds": "AAAA"})),
        ("prompt_embeds", chat({"type": "prompt_embeds", "data": "AAAA"})),
    ],
)
def test_a_field_that_controls_the_engine_passes_only_when_listed(field, body):
    with pytest.raises(InvalidRequest, match=field):
        guard_body(CLOSED, "t", body)
    assert guard_body(RequestRules(engine_fields=[field], cache_salt="shared"), "t", body) == body


def test_no_tenant_can_take_anothers_salt():
    def salt(tenant, **body):
        return guard_body(RequestRules(), tenant, body)["cache_salt"]

    assert salt("a") == salt("a")
    assert (
        len({salt("a"), salt("b"), salt("b", cache_salt=salt("a")), salt("a", cache_salt="x")}) == 4
    )


@pytest.mark.parametrize(
    ("limits", "endpoint", "body", "added"),
    [
        (Limits(), CHAT, {}, {}),
        (Limits(max_tokens=50), CHAT, {"max_tokens": None}, {"max_tokens": 50}),
        (Limits(max_tokens=50, default_max_tokens=9), CHAT, {}, {"max_tokens": 9}),
        (Limits(max_tokens=50), CHAT, {"max_completion_tokens": 50}, {}),
        (Limits(max_tokens=50), "/v1/responses", {}, {"max_output_tokens": 50}),
        (Limits(max_tokens=50), "/v1/completions", {}, {"max_tokens": 16}),
        (Limits(default_max_tokens=50), "/v1/completions", {}, {"max_tokens": 50}),
        (Limits(max_tokens=50), "/v1/embeddings", {}, {}),
    ],
)
def test_a_missing_max_tokens_gets_the_classes(limits, endpoint, body, added):
    assert limit_output(limits, endpoint, body) == body | added


@pytest.mark.parametrize(
    "body",
    [{"max_tokens": 51}, {"max_tokens": "500"}, {"max_tokens": 1, "max_completion_tokens": 51}],
)
def test_too_large_a_max_tokens_is_refused_rather_than_cut(body):
    with pytest.raises(InvalidRequest, match="at most 50"):
        limit_output(Limits(max_tokens=50), CHAT, body)


def test_too_long_a_prompt_is_refused():
    check_prompt(Limits(prompt_tokens=10), 10)
    with pytest.raises(InvalidRequest, match=r"11 tokens.*allows 10"):
        check_prompt(Limits(prompt_tokens=10), 11)
