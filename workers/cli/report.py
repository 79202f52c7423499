"""`slackwater report`"""

import click

from app.history.schemas import ChatImpact, FlexUsage, Impact, ImpactReport, TenantUsage
from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._cli.slowdown import milliseconds, print_slowdown
from slackwater._http.connection import Connection
from slackwater._shared.text import duration, local_time, printable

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
        if impact.slowdown:
            click.echo()
            print_slowdown(impact.slowdown.model_dump())
        if impact.chat.ttft_seconds or impact.chat.tpot_seconds:
            click.echo()
            print_table(_latencies(impact))
        click.echo()
        reasons = [(duration(one.seconds), one.message) for one in impact.reasons]
        print_table([("TIME", "WHY NO MORE WAS SENT"), *reasons[:_REASONS_SHOWN]])
    if whole.tenants:
        click.echo()
        columns = "TENANT", "ANSWERED", "FAILED", "TOKENS IN", "TOKENS OUT", "ENGINE-HOURS"
        print_table([columns, *map(_tenant, whole.tenants)])
        click.echo("Flex requests are among these. Answers reused from an earlier batch are not.")
    if whole.flex:
        click.echo()
        head = "ANSWERED", "FAILED", "REFUSED", "WITHDRAWN", "TOKENS", "MEAN WAIT", "OVER 10 S"
        print_table([("FLEX CLASS", *head), *map(_flex, whole.flex)])
    if whole.total.used_hours is not None:
        click.echo("\n~ marks an estimate.")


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
    return [
        (
            "tokens gained",
            f"{gained:,} ({impact.input_tokens:,} in, {impact.output_tokens:,} out), "
            f"in {impact.answers:,} answers",
        ),
        ("closed, to run again", f"{impact.pauses:,}"),
        (
            "batch load",
            f"{duration(impact.batch_seconds)} of the {duration(impact.watched_seconds)} watched",
        ),
        (
            "engine-hours",
            f"{impact.spare_hours:,.2f} with no chat, {_hours(impact.used_hours)} used",
        ),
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
