"""`slackwater report`"""

import click

from app.history.schemas import ChatImpact, FlexUsage, Impact, ImpactReport, TenantUsage
from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._connection import Connection
from slackwater._text import duration, local_time, printable

_REASONS_SHOWN = 5


@click.command()
@click.option("--since", default="24h", show_default=True, metavar="TIME", help="Up to 400d.")
@client_options
def report(since: str, url: str | None, as_json: bool) -> None:
    """Show what batch work gained, and what it cost chat."""
    found = Connection(url).get("/slackwater/v1/report", since=since)
    if as_json:
        print_json(found)
    else:
        print_impact_report(ImpactReport.model_validate(found))


def print_impact_report(whole: ImpactReport) -> None:
    click.echo(f"From {local_time(whole.start)} to {local_time(whole.end)}")
    if not (whole.backends or whole.tenants):
        click.echo("Nothing was recorded in that time.")
    if len(whole.backends) > 1:
        click.secho("\nAll backends", bold=True)
        print_table(_facts(whole.total))
    for impact in whole.backends:
        click.secho(f"\n{printable(impact.backend)}", bold=True)
        print_table(_facts(impact))
        if impact.chat.seconds:
            click.echo()
            print_table(_latencies(impact))
            click.echo()
            _print_percentiles(impact)
        click.echo()
        reasons = [(duration(one.seconds), one.message) for one in impact.reasons]
        print_table([("TIME", "WHY NO MORE WAS SENT"), *reasons[:_REASONS_SHOWN]])
    if whole.tenants:
        click.echo()
        columns = "TENANT", "ANSWERED", "FAILED", "TOKENS IN", "TOKENS OUT"
        print_table([columns, *map(_tenant, whole.tenants)])
    if whole.flex:
        click.echo()
        head = "ANSWERED", "FAILED", "REFUSED", "WITHDRAWN", "TOKENS", "MEAN WAIT", "OVER 10 S"
        print_table([("FLEX CLASS", *head), *map(_flex, whole.flex)])
    if whole.total.chat.seconds:
        click.echo("\n~ marks an estimate. Latencies are means, unless marked p50 or p95.")


def _tenant(usage: TenantUsage) -> tuple[str, ...]:
    counts = usage.answers, usage.failed, usage.input_tokens, usage.output_tokens
    return usage.tenant, *(f"{count:,}" for count in counts)


def _flex(usage: FlexUsage) -> tuple[str, ...]:
    ended = usage.answers, usage.failed, usage.refused, usage.withdrawn
    counts = (f"{count:,}" for count in (*ended, usage.input_tokens + usage.output_tokens))
    wait = "-" if usage.wait_seconds is None else f"{usage.wait_seconds:,.2f} s"
    return usage.queue_class, *counts, wait, f"{usage.waits_over_10s:,}"


def _facts(impact: Impact) -> list[tuple[str, str]]:
    chat, gained = impact.chat, impact.input_tokens + impact.output_tokens
    within = f"{_share(chat)} of the {duration(chat.seconds)} with chat"
    return [
        (
            "tokens gained",
            f"{gained:,} ({impact.input_tokens:,} in, {impact.output_tokens:,} out), "
            f"in {impact.answers:,} answers",
        ),
        ("tokens wasted", f"{impact.wasted_tokens:,}"),
        ("requests paused", f"{impact.pauses:,}"),
        (
            "batch load",
            f"{duration(impact.batch_seconds)} of the {duration(impact.watched_seconds)} watched",
        ),
        ("within bound", "no chat was timed" if chat.within_bound is None else within),
    ]


def _latencies(impact: Impact) -> list[tuple[str, ...]]:
    def row(label: str, chat: ChatImpact) -> tuple[str, ...]:
        mark = "~" if chat.estimated else ""
        means = (chat.ttft_seconds, chat.tpot_seconds)
        return (
            label,
            *(_milliseconds(mean, mark) for mean in means),
            _share(chat),
            duration(chat.seconds),
        )

    ratios = (impact.ttft_slowdown, impact.tpot_slowdown)
    return [
        ("CHAT", "TTFT", "TPOT", "WITHIN BOUND", "TIME"),
        row("without batch load", impact.chat_without_batch),
        row("with batch load", impact.chat_with_batch),
        ("  times alone", *("-" if one is None else f"~{one:.2f}" for one in ratios), "", ""),
    ]


def _print_percentiles(impact: Impact) -> None:
    def row(label: str, chat: ChatImpact) -> tuple[str, ...]:
        ttft = (chat.ttft_p50_seconds, chat.ttft_p95_seconds)
        return label, *map(_milliseconds, (*ttft, chat.tpot_p50_seconds, chat.tpot_p95_seconds))

    if impact.chat.ttft_p50_seconds is None and impact.chat.tpot_p50_seconds is None:
        click.echo("No p50 or p95: only the plugin measures them.")
        return
    print_table(
        [
            ("TIMED BY THE PLUGIN", "TTFT p50", "TTFT p95", "TPOT p50", "TPOT p95"),
            row("without batch load", impact.chat_without_batch),
            row("with batch load", impact.chat_with_batch),
        ]
    )


def _milliseconds(seconds: float | None, mark: str = "") -> str:
    return "-" if seconds is None else f"{mark}{seconds * 1000:,.1f} ms"


def _share(chat: ChatImpact) -> str:
    # Rounded down, so that 100% means all of it.
    return "-" if chat.within_bound is None else f"~{int(chat.within_bound * 1000 + 1e-6) / 10:g}%"
