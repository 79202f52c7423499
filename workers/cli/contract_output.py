"""Versions of the contract and their reports, as `slackwater contract` prints them."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from app.contract.measurements import HARVEST, SLOWDOWN, TPOT, TTFT
from app.contract.reports import Report
from app.contract.schemas import Version, VersionDetail
from slackwater._cli.output import Block, Bold
from slackwater._shared.text import local_time

_WIDTH = 96
_EVIDENCE = {
    "passed": "It passed validation",
    "failed": "It FAILED validation",
    "stale": "Its report is stale, since the declarations about the engine have changed. That ran",
}


def describe_sections(sections: Mapping[str, Sequence[str]]) -> Iterator[Block]:
    for index, (heading, sentences) in enumerate(sections.items()):
        yield from ("", Bold(heading)) if index else [Bold(heading)]
        for sentence in sentences:
            # A command stays on one line, to be pasted.
            width = 10_000 if sentence.startswith("Start ") else _WIDTH
            lines = textwrap.wrap(sentence, width, subsequent_indent="  ", break_on_hyphens=False)
            yield from (f"  {line}" for line in lines)


def describe_version(detail: VersionDetail) -> Iterator[Block]:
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
    yield from describe_sections({title: facts, **detail.explanation})
    versions = [detail, *filter(None, [detail.previous])]
    yield from _measured(versions, [*detail.warnings, *detail.regressions])


def describe_history(versions: Sequence[Version]) -> Iterator[Block]:
    rows = [
        (v.version, local_time(v.applied_at), v.author, v.evidence, _reason(v)) for v in versions
    ]
    yield [("VERSION", "APPLIED", "AUTHOR", "EVIDENCE", "REASON"), *rows]
    yield from _measured(versions, versions[0].regressions)


def describe_validation(report: Report) -> list[Block]:
    rows = [("", "BOUND", f"LIVE ({report.live_version})", "CANDIDATE", "")]
    for check in report.checks:
        figures = f"{check.relation} {check.bound:g}", f"{check.live:.3f}", f"{check.candidate:.3f}"
        rows.append((check.name, *figures, "pass" if check.passed else "FAIL"))
    verdict = f"The candidate {'passes' if report.passed else 'fails'}. The report is stored."
    return [f"On {report.engine}:", rows, verdict]


def _reason(version: Version) -> str:
    remarks = [
        version.restores is not None and f"Restores version {version.restores}.",
        version.forced and "Forced in.",
        version.regressions and "Regression.",
        version.reason,
    ]
    return " ".join(remark for remark in remarks if isinstance(remark, str) and remark)


def _measured(versions: Sequence[Version], warnings: Sequence[str]) -> Iterator[Block]:
    columns = (TTFT, 1000, ".0f"), (TPOT, 1000, ".1f"), (SLOWDOWN, 1, ".2f"), (HARVEST, 1, ",.0f")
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
        yield from ("", Bold("Means while batch work ran (chat's are estimates)"))
        yield [("VERSION", "BACKEND", "TTFT MS", "TPOT MS", "SLOWDOWN", "BATCH TOKENS/S"), *rows]
    for warning in warnings:
        yield from ("", Bold(f"Warning: {warning}"))
