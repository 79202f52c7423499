"""Which engine a backend is taken for, and what is read of its load."""

import pytest

from app.backends.engines import ENGINES, VLLM
from app.contract.parsing import parse_contract
from tests.support.engine import GAUGES
from workers.engines.load import parse_page, parse_workers
from workers.governor.signals import Load


@pytest.mark.parametrize(
    ("owner", "declared", "name"),
    [
        ("vllm", "", "vllm"),
        ("sglang", "", "sglang"),
        ("llamacpp", "", "llamacpp"),
        ("org/model", "", "tgi"),
        ("openai", "", "other"),
        ("openai", "max_num_seqs: 8", "other"),
        ("openai", "engine: vllm", "vllm"),
        ("sglang", "engine: vllm", "sglang"),
        ("vllm", "engine: sglang", "sglang"),
    ],
)
def test_only_what_is_known_to_be_vllm_gets_a_priority_in_its_bodies(owner, declared, name):
    contract = parse_contract(f"backends: {{a: {{{declared}}}}}")
    engine = contract.engine("a", {"org/model": {"id": "org/model", "owned_by": owner}})
    assert (engine.name, engine.takes_priority) == (name, name == "vllm")


@pytest.mark.parametrize("name", GAUGES)
def test_gauges_count_each_request_once(name):
    load = parse_page(GAUGES[name].format(running=3, waiting=2), ENGINES[name]).load
    assert (load.requests, load.waiting, load.slots) == (5, 2, None)
    assert parse_page(GAUGES[name].format(running="NaN", waiting="x"), ENGINES[name]).load is None


def test_the_page_of_production_stacks_router_is_not_taken_for_an_engines():
    page = "".join(f'vllm:num_requests_running{{server="http://{n}"}} {n}.0\n' for n in (1, 2))
    assert parse_page(page, VLLM) == (None, Load(3, by_replica=(1, 2)))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"workers": 3}', '{"workers": [{"load": "x"}]}'])
def test_another_servers_workers_route_is_no_routers(text):
    assert parse_workers(text, None) is None
