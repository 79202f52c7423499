import asyncio

import pytest

from app.access.caller import LOCAL_CALLER
from app.gateway.server import GatewayError
from app.keys.service import revoke_key
from tests.support.engine import error


@pytest.fixture
def agent(rig):
    rig.key("boss", operator=True)
    return rig.key("bot", tenant="acme", gateway_class="agent", models=["test-model"])


async def test_a_key_cannot_raise_its_priority_by_field_or_header(rig, agent):
    await rig.start()
    for field, header, expected in [
        (None, None, 5),
        (-3, None, 5),
        (None, "-3", 5),
        ("0", "high", 5),
        (5.0, "0", 5),
        ([0], None, 5),
        (float("inf"), None, 5),
        (9, "0", 9),
        (0, "12", 12),
    ]:
        headers = agent | ({} if header is None else {"x-vllm-priority": header})
        reply = await rig.chat(headers, **({} if field is None else {"priority": field}))
        seen = rig.engine.requests[-1]
        assert (reply.status, reply.headers["X-Slackwater-Class"]) == (200, "agent")
        assert (seen.body["priority"], seen.headers["x-vllm-priority"]) == (expected, str(expected))


async def test_without_keys_nobody_gets_ahead_of_chat(rig):
    await rig.start()
    await rig.http.post("/v1/embeddings", json={"input": "a", "priority": -1})
    assert rig.engine.requests[0].body["priority"] == 0


async def test_an_engine_declared_without_priority_gets_none(rig, agent):
    rig.contract(backends={"main": {"engine": "tgi"}})
    await rig.start()
    assert (await rig.chat(agent | {"X-Vllm-Priority": "7"}, priority=7)).status == 200
    assert rig.engine.priorities == {None}


async def test_the_backend_sees_its_own_key_and_never_the_callers(rig, agent, monkeypatch):
    await rig.start()
    secret = agent["Authorization"].removeprefix("Bearer ")
    assert (await rig.chat(agent)).status == (await rig.chat({"X-Api-Key": secret})).status == 200
    rig.engine.api_key = "engine-key"
    monkeypatch.setenv("SLACKWATER_BACKEND_API_KEY", "engine-key")
    await rig.start()
    assert (await rig.chat(agent)).status == 200
    assert all(secret not in str(seen.headers) for seen in rig.engine.requests)


async def test_only_a_key_with_a_class_and_the_model_gets_through(rig, agent):
    jobs_only = rig.key("jobs")
    await rig.start()
    replies = [
        await rig.chat(),
        await rig.chat({"Authorization": "Bearer wrong"}),
        await rig.http.get("/v1/models"),
        await rig.http.post("/tokenize", json={"prompt": "a"}),
        await rig.chat(jobs_only),
        await rig.chat(agent, model="large"),
        await rig.chat(agent, model=None),
    ]
    assert [reply.status for reply in replies] == [401] * 4 + [403] * 3
    assert rig.engine.requests == []


async def test_a_revoked_key_stops_working_without_a_restart(rig, agent):
    await rig.start()
    assert (await rig.chat(agent)).status == 200
    revoke_key(rig.services, LOCAL_CALLER, "bot")
    async with asyncio.timeout(30):
        while (await rig.chat(agent)).status != 401:
            await asyncio.sleep(0.05)


async def test_without_keys_a_web_page_is_refused(rig):
    await rig.start()
    for header in ({"Origin": "https://pages.example"}, {"Host": "pages.example"}):
        assert (await rig.chat(header)).status == 403


async def test_without_keys_it_listens_on_loopback_only(rig):
    with pytest.raises(GatewayError, match="no API keys"):
        # Not a plain spelling of loopback, yet harmless to listen on if the check fails.
        await rig.start(host="127.1")


async def test_without_redis_it_says_how_to_get_one(rig):
    with pytest.raises(GatewayError, match="install redis-server"):
        await rig.start(redis_url=None)


async def test_the_contract_holds_for_each_request(rig, agent):
    limits = {"prompt_tokens": 50, "max_tokens": 8, "default_max_tokens": 2}
    rig.contract(agent={"limits": limits})
    await rig.start()
    for body, code in [
        ({"max_tokens": 9}, "max_tokens_exceeded"),
        ({"messages": [{"role": "user", "content": "word " * 60}]}, "prompt_tokens_exceeded"),
        ({"chat_template": "{{ messages }}"}, "field_not_allowed"),
    ]:
        reply = await rig.chat(agent, **body)
        assert (reply.status, (await reply.json())["error"]["code"]) == (400, code)
    await rig.chat(agent, max_tokens=None)
    [seen] = rig.engine.requests
    assert seen.body["max_tokens"] == 2 and seen.body["cache_salt"]


async def test_an_unknown_server_gets_priority_in_a_header_and_may_refuse_the_salt(rig, agent):
    rig.engine.intercept = lambda seen: error(400, "No cache_salt") if b"salt" in seen.raw else None
    rig.contract(backends={"*": {"engine": "other"}})
    await rig.start()
    assert (await rig.chat(agent)).status == 200
    sent = [
        (seen.priority, {"priority", "cache_salt"} & set(seen.body)) for seen in rig.engine.requests
    ]
    assert sent == [(5, {"cache_salt"}), (5, set())]
