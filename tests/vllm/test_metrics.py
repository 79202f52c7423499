import httpx2
import pytest
from aiohttp import web

from app.backends.engines import VLLM
from bench.engine.server import serving
from tests.support.calls import chat
from workers.engines.load import LoadReader
from workers.engines.vllm.client import REQUEST_ID, Client
from workers.engines.vllm.metrics import SHORT_PAGE, WHOLE_PAGE, parse_metrics
from workers.engines.vllm.shaping import CHAT

PAGE = """\
process_start_time_seconds 1.7e+09
# HELP vllm:num_requests_running Number of requests.
vllm:num_requests_running{engine="0",model_name="odd } name 7"} 3.0
vllm:num_requests_running{engine="1",model_name="odd } name 7"} 4.0
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:prompt_tokens_total{engine="0"} 22160.0
vllm:prompt_tokens_by_source_total{engine="0",source="local_compute"} 2000.0
vllm:prompt_tokens_by_source_total{engine="0",source="local_cache_hit"} 20160.0
vllm:inter_token_latency_seconds_bucket{le="0.1"} 9.0
vllm:inter_token_latency_seconds_count 10.0
vllm:inter_token_latency_seconds_sum 0.5
vllm:time_per_output_token_seconds_count 10.0
vllm:request_time_per_output_token_seconds_count 1.0
vllm:generation_tokens_total NaN
vllm:cache_config_info{block_size="16",enable_prefix_caching="True",num_gpu_blocks="100"} 1.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b",waiting_lora_adapters="c"} 200.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="z",waiting_lora_adapters=""} 100.0
"""


def test_ranks_are_summed_and_look_alike_series_left_out():
    sample = parse_metrics(PAGE)
    assert (sample.running, sample.waiting, sample.ranks, sample.kv_usage) == (7, 2, 2, 0.5)
    assert (sample.prompt_tokens, sample.computed_tokens) == (22160, 2000)
    assert (sample.token_gaps, sample.token_gap_seconds, sample.generated_tokens) == (10, 0.5, 0)
    assert (sample.block_size, sample.kv_tokens, sample.prefix_caching) == (16, 800, True)
    assert (sample.started_at, sample.deferred) == (1.7e9, 1)


def test_the_latest_set_of_adapters_counts():
    sample = parse_metrics(PAGE)
    assert sample.max_adapters == 2
    assert sample.adapters == {"a", "b", "c"}


def test_the_kv_cache_is_that_of_one_rank():
    page = PAGE.replace("{block_size", '{kv_cache_size_tokens="790",block_size')
    assert (parse_metrics(PAGE).kv_tokens, parse_metrics(page).kv_tokens) == (800, 790)


def test_steps_are_not_believed_where_several_api_servers_each_count_them():
    page = PAGE + "vllm:iteration_tokens_total_count 40.0\n"
    assert parse_metrics(page).steps == 40
    assert parse_metrics(page.partition("\n")[2]).steps is None


def test_an_embedding_servers_one_block_is_no_kv_cache():
    assert parse_metrics(PAGE.replace('blocks="100"', 'blocks="1"')).kv_tokens is None


@pytest.mark.parametrize("page", ["", "<html></html>", "tgi_queue_size 0\n"])
def test_another_servers_page_is_no_sample(page):
    assert parse_metrics(page) is None


@pytest.mark.parametrize(
    ("status", "short_page", "asked"),
    [
        (200, PAGE, ["/metrics/", "/metrics/"]),
        (200, "", ["/metrics/", "/metrics", "/metrics"]),
        (404, "", ["/metrics/", "/metrics", "/metrics"]),
        (307, "", ["/metrics/", "/metrics", "/metrics"]),
        (502, "", ["/metrics/", "/metrics", "/metrics"]),
    ],
    ids=["served", "empty", "unknown", "redirected", "broken"],
)
async def test_the_whole_page_is_read_only_where_the_short_one_fails(status, short_page, asked):
    paths = []

    async def page(request):
        paths.append(request.path)
        whole = request.path == WHOLE_PAGE
        return web.Response(text=PAGE) if whole else web.Response(status=status, text=short_page)

    app = web.Application()
    app.router.add_get("/{any:.*}", page)
    async with serving(app, "127.0.0.1", 0) as port, Client(f"http://127.0.0.1:{port}") as client:
        reader = LoadReader(client, is_vllm_router=False)
        assert [(await reader.read(VLLM)).sample for _ in range(2)] == 2 * [parse_metrics(PAGE)]
    assert paths == asked


@pytest.mark.real_vllm
def test_a_real_short_page_says_the_same_as_the_whole(vllm_url):
    def read(path):
        return httpx2.get(vllm_url + path).text

    # An earlier test's last request may still be leaving.
    pages = ((read(SHORT_PAGE), read(WHOLE_PAGE)) for _ in range(200))
    short, whole = next(p for p in pages if parse_metrics(p[0]) == parse_metrics(p[1]))
    assert parse_metrics(short) and len(short) < len(whole) / 5


@pytest.mark.real_vllm
async def test_a_real_request_moves_the_counters(vllm_url):
    async with Client(vllm_url) as client:
        before = parse_metrics(await client.page(WHOLE_PAGE))
        body = chat("Count.", max_tokens=5, ignore_eos=True)
        reply = (await client.answer(CHAT, body, 10, {REQUEST_ID: "id"})).body
        after = parse_metrics(await client.page(WHOLE_PAGE))
    assert after.generated_tokens - before.generated_tokens == 5
    assert after.prompt_tokens - before.prompt_tokens == reply["usage"]["prompt_tokens"]
    assert after.first_tokens - before.first_tokens == 1
    assert after.token_gaps - before.token_gaps == 4
    assert after.prefix_caching and after.kv_tokens and after.started_at
