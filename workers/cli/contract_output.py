"""How `slackwater contract` prints versions and reports."""

import textwrap
from collections.abc import Mapping, Sequence

import click

from app.contract.measurements import HARVEST, SLOWDOWN, TPOT, TTFT
from app.contract.reports import Report
from app.contract.schemas import Version, VersionDetail
from slackwater._cli.output import print_table
from slackwater._shared.text import local_time, printable

_WIDTH = 96
_EVIDENCE = {
    "passed": "It passed validation",
    "failed": "It FAILED validation",
    "stale": "Its report is stale, since the declarations about the engine have changed. That ran",
}


def print_sections(sections: Mapping[str, Sequence[str]]) -> None:
    for index, (heading, sentences) in enumerate(sections.items()):
        click.secho(f"\n{heading}" if index else heading, bold=True)
        for sentence in map(printable, sentences):
            # A command stays on one line, to be pasted.
            width = 10_000 if sentence.startswith("Start ") else _WIDTH
            lines = textwrap.wrap(sentence, width, subsequent_indent="  ", break_on_hyphens=False)
            click.echo(textwrap.indent("\n".join(lines), "  "))


def print_version(detail: VersionDetail) -> None:
    facts = [f"Applied {local_time(detail.applied_at)} by {detail.author}. {_reason(detail)}"]
    if report := detail.report:
        facts.append(
            f"{_EVIDENCE[detail.evidence]} at {local_time(report.created_at)}, on {report.engine}."
        )
    else:
        facts.append("It has no validation report.")
    if detail.live and detail.rollback_to is not None:
        facts.append(f"`slackwater contract rollback` restores version {detail.rollback_to}.")
    title = f"Version {detail.version} {'is live' if detail.live else '(not live)'}"
    print_sections({title: facts, **detail.explanation})
    _print_measured([detail, *filter(None, [detail.previous])])
    _print_warnings([*detail.warnings, *detail.regressions])


def print_history(versions: Sequence[Version]) -> None:
    rows = [
        (v.version, local_time(v.applied_at), v.author, v.evidence, _reason(v)) for v in versions
    ]
    print_table([("VERSION", "APPLIED", "AUTHOR", "EVIDENCE", "REASON"), *rows])
    _print_measured(versions)
    _print_warnings(versions[0].regressions)


def print_report(report: Report) -> None:
    click.echo(f"On {printable(report.engine)}:")
    rows = [
        (
            check.name,
            f"{check.relation} {check.bound:g}",
            f"{check.live:.3f}",
            f"{check.candidate:.3f}",
            "pass" if check.passed else "FAIL",
        )
        for check in report.checks
    ]
    print_table([("", "BOUND", f"LIVE ({report.live_version})", "CANDIDATE", ""), *rows])
    click.echo(f"The candidate {'passes' if report.passed else 'fails'}. The report is stored.")


def _reason(version: Version) -> str:
    remarks = [
        version.restores is not None and f"Restores version {version.restores}.",
        version.forced and "Forced in.",
        version.regressions and "Regression.",
        version.reason,
    ]
    return " ".join(remark for remark in remarks if isinstance(remark, str) and remark)


def _print_measured(versions: Sequence[Version]) -> None:
    columns = (
        (TTFT, 1000, ".0f"),
        (TPOT, 1000, ".1f"),
        (SLOWDOWN, 1, ".2f"),
        (HARVEST, 1, ",.0f"),
    )
    rows = [
        (
            version.version,
            backend,
            *(f"{means[name] * by:{form}}" if name in means else "-" for name, by, form in columns),
        )
        for version in versions
        for backend, means in version.measured.items()
    ]
    if rows:
        click.secho("\nMeans while batch work ran (chat's are estimates)", bold=True)
        header = ("VERSION", "BACKEND", "TTFT MS", "TPOT MS", "SLOWDOWN", "BATCH TOKENS/S")
        print_table([header, *rows])


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        click.secho(f"\nWarning: {printable(warning)}", fg="yellow")
