"""A contract in plain words, for `contract show` and for whoever reviews a change."""

from collections.abc import Iterator, Sequence

from app.access.caller import Caller
from app.contract.declarations import launch_command
from app.contract.document import (
    ALL_DAY,
    DAYS,
    EVERY_BACKEND,
    Bound,
    Contract,
    Declaration,
    QueueClass,
)
from app.contract.permissions import class_at_gateway, job_classes


def explain(contract: Contract, keys: Sequence[Caller] | None) -> dict[str, list[str]]:
    """Sentences under headings. `keys` is None where there is no service to ask."""
    return {
        "The promise to chat": list(_promise(contract)),
        "Classes and their budgets": list(_classes(contract)),
        "Can a long prompt make a short one wait?": list(_prefill(contract)),
        "Who may set which priority": list(_access(contract, keys)),
        "Under pressure": list(_pressure(contract)),
        "What a request may contain": list(_requests(contract)),
        "Engines (declared, not enforced: `slackwater doctor` compares)": list(_engines(contract)),
        "Changing this contract": list(_evidence(contract)),
    }


def _promise(contract: Contract) -> Iterator[str]:
    yield f"Batch work of every class gives way to chat, to keep {_terms(contract.bound)}."
    for label, declared in _declarations(contract):
        if declared.bound:
            yield f"On {label}, it keeps {_terms(declared.bound)} instead."
    if timetable := contract.timetable:
        for period in timetable.periods:
            days = "Every day" if set(period.days) == set(DAYS) else f"On {', '.join(period.days)}"
            hours = "all day" if period.hours == ALL_DAY else period.hours
            where = f" on {', '.join(period.backends)}" if period.backends else ""
            effect = f"keeps {_terms(period.bound)} instead" if period.bound else "is held"
            yield f"{days}, {hours} ({timetable.time_zone}), batch work{where} {effect}."


def _terms(bound: Bound) -> str:
    terms = _present(
        (bound.slowdown, "its time to first token and per token within {:g} times chat alone"),
        (bound.ttft_seconds, "its time to first token under {:g} s at p95"),
        (bound.tpot_seconds, "its time per token under {:g} s at p95"),
    )
    return " and ".join(terms)


def _ranked(contract: Contract) -> list[tuple[str, QueueClass]]:
    return [*contract.classes_for("gateway").items(), *contract.classes_for("jobs").items()]


def _classes(contract: Contract) -> Iterator[str]:
    for name, own in _ranked(contract):
        kind = "gateway" if own.traffic == "gateway" else "jobs"
        default = ", the default" if name == contract.default_class else ""
        sentences = [f"{name} ({kind}, priority {own.priority}{default}):", own.intent.strip()]
        if own.traffic == "jobs":
            sentences.append(
                f"Gets at least {own.min_share * 100:g}% of the harvest."
                if own.min_share
                else "Has no minimum share, so more urgent jobs can starve it."
            )
            sentences.append(
                "Tenants share by tokens, and so do a tenant's batches."
                if own.order == "fair"
                else "The oldest batch goes first."
            )
        limits = own.limits
        ceilings = _present(
            (limits.open_requests, "{:,} open requests a backend"),
            (limits.prompt_tokens, "{:,} tokens a prompt"),
            (limits.queued_tokens, "{:,} queued tokens"),
            (limits.max_tokens, "{:,} tokens an answer"),
            (limits.timeout_seconds, "{:g} s a request"),
            (limits.wait_seconds, "{:g} s of waiting for a flex request"),
        )
        sentences.append(f"At most {', '.join(ceilings)}." if ceilings else "No ceilings.")
        sentences += _present((limits.default_max_tokens, "max_tokens defaults to {:,}."))
        yield " ".join(filter(None, sentences))


def _prefill(contract: Contract) -> Iterator[str]:
    prefill = contract.prefill
    which = _present((prefill.long_prompt_tokens, "over {:,} tokens")) or ["that is long"]
    size = _present((prefill.slice_tokens, "of at most {:,} tokens")) or ["that fit the bound"]
    yield (
        f"A batch prompt {which[0]} goes in rarely, and between chats if it can. With the plugin "
        f"it is computed in pieces {size[0]}, so a chat waits for one piece at worst."
    )
    if prefill.passing_seconds:
        yield (
            "Among batch requests, short ones pass a long one that does not fit yet for up to "
            f"{prefill.passing_seconds:g} s. Then they wait for it."
        )
    else:
        yield "Among batch requests, yes: none passes an earlier one that does not fit yet."
    for label, declared in _declarations(contract):
        yield f"Inside the engine of {label}, {_engine_prefill(declared)}."


def _engine_prefill(declared: Declaration) -> str:
    if declared.assumed_engine != "vllm":
        return "the engine's own scheduler decides"
    if declared.enable_chunked_prefill is False:
        return "yes: chunked prefill is off, so everyone waits for a whole prompt"
    if threshold := declared.long_prefill_token_threshold:
        return f"only briefly: a prompt takes at most {threshold:,} tokens of a step"
    return (
        "yes: a prompt that has started takes each step's whole token budget, whatever the "
        "priorities, unless vLLM has --long-prefill-token-threshold"
    )


def _access(contract: Contract, keys: Sequence[Caller] | None) -> Iterator[str]:
    yield "A class sets the priority. A request's own field or header can only make it less urgent."
    if keys is not None and not keys:
        yield "There are no keys, so whoever is on this machine counts as the tenant `default`."
    for name, own in _ranked(contract):
        if keys:
            users = [
                f"{key.name} ({key.tenant})"
                for key in keys
                if name in (class_at_gateway(contract, key), *job_classes(contract, key))
            ]
        elif own.tenants is None:
            users = ["every tenant"]
        else:
            users = own.tenants
        yield f"{name} (priority {own.priority}): {', '.join(users) or 'nobody'}."


def _pressure(contract: Contract) -> Iterator[str]:
    yield "When chat needs the engine, the least urgent batch work pauses first. Nothing is lost."
    never_full = []
    for name, own in _ranked(contract):
        jobs, when_full = own.traffic == "jobs", own.when_full
        ceiling = own.limits.queued_tokens if jobs else own.limits.open_requests
        if ceiling is None:
            never_full.append(name)
            continue
        rejected = f"gets a 429 with Retry-After: {when_full.retry_after_seconds}"
        outcome = {
            "queue": f"waits; with {when_full.queue_limit:,} waiting, the next {rejected}",
            "reject": rejected,
            "downgrade": f"moves to the class {when_full.to}",
            "reroute": f"goes to the backend {when_full.to}",
        }[when_full.action]
        unit, arrival = ("queued tokens", "batch") if jobs else ("open requests", "request")
        yield f"{name} is full at {ceiling:,} {unit}. A new {arrival} then {outcome}."
    if never_full:
        yield f"Never full: {', '.join(never_full)}."


def _requests(contract: Contract) -> Iterator[str]:
    rules = contract.requests
    hosts = ["any host"] if "*" in rules.media_hosts else rules.media_hosts
    yield f"Media may be inline{', or fetched from ' + ', '.join(hosts) if hosts else ' only'}."
    yield f"Fields that control the engine: {', '.join(rules.engine_fields) or 'none'}."
    if rules.extra_fields:
        yield f"Fields that vLLM does not read, and that pass: {', '.join(rules.extra_fields)}."
    if rules.cache_salt == "per_tenant":
        yield "Each tenant has its own part of the prefix cache."
    else:
        yield "Tenants share the prefix cache."


def _declarations(contract: Contract) -> Iterator[tuple[str, Declaration]]:
    for name, declared in (contract.backends or {EVERY_BACKEND: Declaration()}).items():
        every = "each backend" if len(contract.backends) <= 1 else "each other backend"
        yield every if name == EVERY_BACKEND else name, declared


def _engines(contract: Contract) -> Iterator[str]:
    for label, declared in _declarations(contract):
        if command := launch_command(declared):
            yield f"Start {label} with: {command}"
        if count := declared.open_requests:
            yield f"Where its costs cannot be learned, {label} has {count:,} requests open."
        if declared.assumed_engine != "vllm":
            yield f"No priority is sent to {label}, since it is not vLLM."
        elif declared.scheduling_policy == "fcfs":
            yield f"Under fcfs, {label} ignores priority: only the governor protects chat."


def _evidence(contract: Contract) -> Iterator[str]:
    evidence, mix = contract.evidence, contract.evidence.workload
    yield (
        f"`contract validate` runs chat ({mix.chat_prompt_tokens:,} tokens in, "
        f"{mix.chat_output_tokens:,} out, {mix.chat_load:.0%} load) beside batch work "
        f"({mix.batch_prompt_tokens:,} in, {mix.batch_output_tokens:,} out)."
    )
    terms = _present(
        (evidence.max_slowdown, "a slowdown of at most {:g}"),
        (evidence.min_harvest, "a harvest of at least {:.0%}"),
    )
    needed = "needs" if evidence.required else "does not need"
    yield f"To pass takes {' and '.join(terms)}. `contract apply` {needed} a passing report."


def _present(*terms: tuple[float | None, str]) -> list[str]:
    return [template.format(value) for value, template in terms if value is not None]
