from dataclasses import replace

import pytest

from bench.results import ChatTiming, Run, percentile, summarise, worst_slowdown
from bench.traces import TraceError, read_trace
from bench.workloads import CHATS, chat_workload


def test_percentiles_interpolate_and_leave_out_what_was_not_measured():
    assert percentile([4, None, 1, 2, 3], 50) == 2.5
    assert percentile(list(range(101)), 95) == 95
    assert percentile([None], 50) is None


def test_a_slowdown_of_every_chat_alike_has_no_interval_however_chats_differ():
    alone = Run(10, [ChatTiming(n, 0.1 * (1 + n % 17), 0.01, 0.02) for n in range(100)])
    run = Run(10, [replace(chat, ttft=1.5 * chat.ttft) for chat in alone.chats], 500, 90, 10)
    figures = summarise(run, alone, full_rate=200)
    median = figures["latency"]["ttft_p50"]
    assert median["slowdown_interval"] == pytest.approx([1.5, 1.5])
    assert (figures["harvest"], figures["waste"]) == (0.25, 0.1)
    assert worst_slowdown(run, alone) == pytest.approx(1.5)


@pytest.mark.parametrize("name", sorted(CHATS.keys() - {"none"}))
def test_a_workload_is_given_by_its_seed(name):
    chats = chat_workload(name, 100, seed=1)
    assert chats == chat_workload(name, 100, seed=1) != chat_workload(name, 100, seed=2)
    assert [chat.at for chat in chats] == sorted(chat.at for chat in chats)


def test_an_azure_trace_starts_at_zero_and_ends_with_the_run(tmp_path):
    rows = [f"2023-11-16 18:17:{second:02}.5000000,{second},0" for second in (3, 5, 30)]
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    chats = read_trace(path, 10)
    assert [(c.at, c.prompt_tokens, c.output_tokens) for c in chats] == [(0, 3, 1), (2, 5, 1)]


def test_a_mooncake_trace_keeps_shared_prefixes_and_spreads_a_tick(tmp_path):
    row = '{"timestamp": %d, "input_length": 900, "output_length": 5, "hash_ids": [7, %d]}'
    (path := tmp_path / "t.jsonl").write_text(
        "\n".join([row % (0, 1), row % (0, 2), row % (3000, 3)])
    )
    first, second, last = read_trace(path, 10)
    assert 0 < first.at < second.at < last.at == 3
    assert first.content[0] == second.content[0]
    assert first.content[1] != second.content[1]


@pytest.mark.parametrize(
    "text", ["a,b\n1,2", '{"timestamp":0,"input_length":1,"output_length":1}\n{']
)
def test_a_bad_trace_names_its_line(tmp_path, text):
    (path := tmp_path / "t").write_text(text)
    with pytest.raises(TraceError, match="line 2: expected"):
        read_trace(path, 10)
