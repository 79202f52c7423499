"""`slackwater report`"""

from collections.abc import Iterator

import click

from app.history.schemas import ChatImpact, FlexUsage, Impact, ImpactReport, TenantUsage
from slackwater._cli.options import pass_api
from slackwater._cli.output import Block, Bold, show
from slackwater._cli.slowdown import describe_slowdown, milliseconds
from slackwater._http.connection import Connection
from slackwater._shared.text import duration, local_time

_REASONS_SHOWN = 5


@click.command()
@click.option("--since", default="24h", show_default=True, metavar="TIME", help="Up to 400d.")
@pass_api
def report(api: Connection, since: str) -> None:
    """Show what batch work gained, and what it cost chat."""
    found = api.get("/slackwater/v1/report", since=since)
    show(found, *describe_report(ImpactReport.model_validate(found)))


def describe_report(whole: ImpactReport) -> Iterator[Block]:
    yield f"From {local_time(whole.start)} to {local_time(whole.end)}"
    if not (whole.backends or whole.tenants):
        yield "Nothing was recorded in that time."
    if len(whole.backends) > 1:
        yield from ("", Bold("All backends"), _facts(whole.total))
    for impact in whole.backends:
        yield from ("", Bold(impact.backend), _facts(impact), "")
        if impact.slowdown:
            yield from (*describe_slowdown(impact.slowdown.model_dump()), "")
        if impact.chat.ttft_seconds or impact.chat.tpot_seconds:
            yield from (_latencies(impact), "")
        reasons = [(duration(reason.seconds), reason.message) for reason in impact.reasons]
        yield [("TIME", "WHY NO MORE WAS SENT"), *reasons[:_REASONS_SHOWN]]
    if whole.tenants:
        columns = "TENANT", "ANSWERED", "FAILED", "TOKENS IN", "TOKENS OUT", "ENGINE-HOURS"
        yield from ("", [columns, *map(_tenant, whole.tenants)])
        yield "Flex requests are among these. Answers reused from an earlier batch are not."
    if whole.flex:
        head = "ANSWERED", "FAILED", "REFUSED", "WITHDRAWN", "TOKENS", "MEAN WAIT", "OVER 10 S"
        yield from ("", [("FLEX CLASS", *head), *map(_flex, whole.flex)])
    if whole.total.used_hours is not None:
        yield from ("", "~ marks an estimate.")


def _tenant(usage: TenantUsage) -> tuple[str, ...]:
    counts = usage.answers, usage.failed, usage.input_tokens, usage.output_tokens
    return usage.tenant, *(f"{count:,}" for count in counts), _hours(usage.used_hours)


def _flex(usage: FlexUsage) -> tuple[str, ...]:
    ended = usage.answers, usage.failed, usage.refused, usage.withdrawn
    counts = (f"{count:,}" for count in (*ended, usage.input_tokens + usage.output_tokens))
    wait = "-" if usage.wait_seconds is None else f"{usage.wait_seconds:,.2f} s"
    return usage.queue_class, *counts, wait, f"{usage.waits_over_10s:,}"


def _facts(impact: Impact) -> list[tuple[str, str]]:
    gained = impact.input_tokens + impact.output_tokens
    tokens = f"{gained:,} ({impact.input_tokens:,} in, {impact.output_tokens:,} out)"
    load = f"{duration(impact.batch_seconds)} of the {duration(impact.watched_seconds)} watched"
    hours = f"{impact.spare_hours:,.2f} with no chat, {_hours(impact.used_hours)} used"
    return [
        ("tokens gained", f"{tokens}, in {impact.answers:,} answers"),
        ("closed to give way", f"{impact.pauses:,}"),
        ("batch load", load),
        ("engine-hours", hours),
    ]


def _latencies(impact: Impact) -> list[tuple[str, ...]]:
    def row(label: str, chat: ChatImpact) -> tuple[str, ...]:
        ttft = chat.ttft_seconds, chat.ttft_p50_seconds, chat.ttft_p95_seconds
        tpot = chat.tpot_seconds, chat.tpot_p50_seconds, chat.tpot_p95_seconds
        return label, *map(milliseconds, (*ttft, *tpot)), duration(chat.seconds)

    return [
        ("ALL CHAT", "TTFT MEAN", "p50", "p95", "TPOT MEAN", "p50", "p95", "TIME"),
        row("without batch load", impact.chat_without_batch),
        row("with batch load", impact.chat_with_batch),
    ]


def _hours(hours: float | None) -> str:
    return "-" if hours is None else f"~{hours:,.2f}"
