"""The contract's format. These models are also its JSON Schema and its built-in default."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, get_args
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field

from app.access.caller import NAME_PATTERN
from app.backends.addresses import names_of
from app.backends.engines import VLLM, Engine, recognise
from app.backends.weights import Cards, weights_id
from app.contract.policy import Policy

EVERY_BACKEND = "*"
ALL_DAY = "00:00-24:00"

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = get_args(Day)
_CLOCK = r"([01]?[0-9]|2[0-3]):[0-5][0-9]"
# One string holds both times, because YAML would read an 18:00 of its own as the number 1080.
Hours = Annotated[str, Field(pattern=rf"^{_CLOCK} ?- ?({_CLOCK}|24:00)$")]
BackendName = Annotated[str, Field(min_length=1, max_length=255)]
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Count = Annotated[int, Field(ge=1, le=10**15)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
Ratio = Annotated[float, Field(gt=1, le=1000)]
Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Bound(Section):
    """How much batch work may slow interactive traffic. Each bound that is set has to hold."""

    slowdown: Ratio | None = 1.25
    """Time to first token and time per output token, as a ratio to chat alone."""
    ttft_seconds: Seconds | None = None
    """Time to first token, at p95."""
    tpot_seconds: Seconds | None = None
    """Time per output token, at p95."""


class Period(Section):
    """Hours of the week in which batch work is held, or keeps another bound."""

    days: Annotated[list[Day], Field(min_length=1, max_length=7)] = list(DAYS)
    """The days on which it begins."""
    hours: Hours = ALL_DAY
    """Such as `09:00-18:00`. With `22:00-06:00` it ends on the next day."""
    backends: Annotated[list[BackendName], Field(min_length=1)] | None = None
    """The backends or `dns+` groups that it is for. All of them, if left out."""
    hold: bool = False
    """No batch work or flex request runs."""
    bound: Bound | None = None
    """Takes the place of the contract's `bound`, and of the own bound of a backend named here."""

    @property
    def minutes(self) -> tuple[int, int]:
        """Its beginning and its end, each counted from midnight."""
        clocks = [clock.split(":") for clock in self.hours.split("-")]
        begin, end = (60 * int(hour) + int(minute) for hour, minute in clocks)
        return begin, end

    def covers(self, local: datetime) -> bool:
        (begin, end), minute = self.minutes, 60 * local.hour + local.minute
        if end < begin and minute < end:
            return DAYS[local.weekday() - 1] in self.days
        return DAYS[local.weekday()] in self.days and begin <= minute and not begin < end <= minute


class Timetable(Section):
    """What changes by the hour and the weekday."""

    time_zone: Annotated[str, Field(max_length=100)]
    """Such as `Europe/Berlin`. The hours follow its clocks when they change."""
    periods: Annotated[list[Period], Field(max_length=50)]
    """Where they overlap, a hold wins, and otherwise the first that is listed."""


class Limits(Section):
    """A class's ceilings. One that is left out does not apply."""

    open_requests: Count | None = None
    """Requests open at once on each backend. A gateway class is full at this number."""
    prompt_tokens: Count | None = None
    """The longest prompt. A longer one is refused."""
    queued_tokens: Count | None = None
    """Estimated input tokens of unfinished requests. A job class is full at this number."""
    default_max_tokens: Count | None = None
    """The `max_tokens` of a request that sets none."""
    max_tokens: Count | None = None
    """The largest `max_tokens`. A request that asks for more is refused."""
    timeout_seconds: Seconds | None = None
    """How long a request may stay open at the backend."""
    wait_seconds: Seconds | None = None
    """How long a flex request may wait for the engine, in all. If left out, 540."""

    @property
    def flex_wait_seconds(self) -> float:
        # OpenAI's clients give up after 600 s, and this leaves a minute for the answer.
        return self.wait_seconds or 540.0


class WhenFull(Section):
    """What a full class does with a new batch or request."""

    action: Literal["queue", "reject", "downgrade", "reroute"] = "queue"
    """Let it wait, answer 429, move it to a less urgent class, or send it to another backend."""
    to: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """The class for `downgrade`, or the backend or `dns+` group for `reroute`."""
    queue_limit: Count = 100
    """For `queue`: how many batches or requests may wait. One more is rejected."""
    retry_after_seconds: Annotated[int, Field(ge=1, le=86400)] = 30
    """The `Retry-After` of a rejection."""


class QueueClass(Section):
    intent: Annotated[str, Field(max_length=500)] = ""
    """What the class is for. `contract show` prints it."""
    traffic: Literal["jobs", "gateway"] = "jobs"
    """Whether the class takes batches and flex requests, or live requests through the gateway."""
    priority: Annotated[int, Field(ge=0, le=1_000_000)]
    """Sent to vLLM, where lower is more urgent. Chat that goes straight to vLLM has 0."""
    min_share: Share = 0.0
    """For jobs: the part of the harvested tokens that more urgent classes cannot take from it."""
    order: Literal["fair", "fcfs"] = "fair"
    """For jobs: tenants, then their batches, share by tokens served; or the oldest batch first."""
    tenants: list[Name] | None = None
    """The tenants whose keys may use the class. All of them, if left out."""
    limits: Limits = Limits()
    when_full: WhenFull = WhenFull()


class TgiSettings(Section):
    """Text Generation Inference's own scheduler settings, under its names for them."""

    max_batch_total_tokens: Count | None = None
    max_batch_prefill_tokens: Count | None = None
    waiting_served_ratio: Annotated[float, Field(ge=0)] | None = None
    max_waiting_tokens: Count | None = None
    max_concurrent_requests: Count | None = None


class Declaration(Section):
    """What the operator declares about an engine, under vLLM's names. Slackwater cannot set it."""

    engine: Literal["vllm", "sglang", "tgi", "llamacpp", "other"] | None = None
    """If left out, it is recognised by its list of models. Only vLLM gets a `priority` field."""
    bound: Bound | None = None
    """Takes the place of the contract's whole `bound` on this backend."""
    open_requests: Count | None = None
    """How many requests to keep open where neither the plugin nor vLLM's metrics can pace them."""
    revision: Annotated[str, Field(max_length=200)] | None = None
    """The model's revision. Answers are not reused across a change of it."""
    quantization: Annotated[str, Field(max_length=200)] | None = None
    scheduling_policy: Literal["priority", "fcfs"] | None = None
    scheduler_cls: Literal["slackwater_vllm.Scheduler"] | None = None
    """Says that every replica has the plugin, for a router whose replicas cannot be reached."""
    max_num_seqs: Count | None = None
    """Sequence slots. The governor keeps its reserve below this, and need not learn it."""
    max_num_batched_tokens: Count | None = None
    """The token budget of one step."""
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    long_prefill_token_threshold: Annotated[int, Field(ge=0)] | None = None
    """The most tokens that one prompt takes of a step. 0 is no limit."""
    max_num_partial_prefills: Count | None = None
    """Only older versions of vLLM have this setting."""
    max_long_partial_prefills: Count | None = None
    """Only older versions of vLLM have this setting."""
    tgi: TgiSettings | None = None

    @property
    def assumed_engine(self) -> str:
        """For where there is no backend to recognise."""
        return self.engine or VLLM.name


class Prefill(Section):
    """How Slackwater feeds prompts to an engine."""

    slice_tokens: Count | None = None
    """The most prompt tokens that the plugin adds to a step beside chat."""
    long_prompt_tokens: Count | None = None
    """Prompts up to this length do not count as long. If left out, the bound alone decides."""
    passing_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    """How long short prompts may pass a long one that does not fit yet. 0 forbids passing."""


class RequestRules(Section):
    """What a request may contain, given that it reaches the engine under the service's own key."""

    media_hosts: list[Annotated[str, Field(pattern=r"^(\*|(\*\.)?[a-z0-9][a-z0-9._-]*)$")]] = []
    """Hosts that media URLs may name: `cdn.example.com`, `*.example.com`, or `*` for any."""
    engine_fields: list[str] = []
    """Fields that control the engine and may pass, such as `chat_template` or `vllm_xargs`."""
    extra_fields: list[Name] | None = None
    """Fields that your engines read and vLLM 0.32 does not, such as llama.cpp's `grammar`."""
    cache_salt: Literal["shared", "per_tenant"] = "per_tenant"
    """With `shared`, tenants reuse each other's cached prefixes, and can tell that they do."""


class Workload(Section):
    """The mix of chat and batch work that `contract validate` runs."""

    chat_load: Annotated[float, Field(gt=0, le=0.95)] = 0.3
    """About how much of the time chat alone keeps the engine busy."""
    chat_prompt_tokens: Annotated[int, Field(ge=1, le=100_000)] = 96
    chat_output_tokens: Annotated[int, Field(ge=2, le=10_000)] = 32
    batch_prompt_tokens: Annotated[int, Field(ge=1, le=100_000)] = 256
    batch_output_tokens: Annotated[int, Field(ge=1, le=10_000)] = 96
    gateway: bool = False
    """Whether chat comes through the gateway."""
    chats: Annotated[int, Field(ge=10, le=10_000)] = 200
    """How many chats each run measures."""


class Evidence(Section):
    """What a change has to show before and after it goes live."""

    required: bool = False
    """Refuse to apply this contract, or the next one, without a passing report."""
    workload: Workload = Workload()
    max_slowdown: Ratio | None = 1.5
    """The worst measured slowdown of chat that passes, for TTFT and TPOT at p50 and p95."""
    min_harvest: Share = 0.05
    """The least batch throughput that passes, as a share of what batch work gets alone."""
    rollback_to: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """The version that `contract rollback` restores. If left out, the one before."""


_UNDECLARED = Declaration()
DEFAULT_CLASSES = {
    "interactive": QueueClass(intent="A person is waiting.", traffic="gateway", priority=0),
    "agent": QueueClass(
        intent="A program is waiting for each answer.", traffic="gateway", priority=5
    ),
    "review": QueueClass(intent="Jobs that someone will read soon.", priority=8, min_share=0.1),
    "batch": QueueClass(intent="Ordinary jobs.", priority=10, min_share=0.1),
    "background": QueueClass(intent="Backfills with no deadline.", priority=20, min_share=0.05),
}


class Contract(Section):
    """How Slackwater shares engines between chat and batch work. Every field has a default."""

    format: Literal[1] = 1
    """The version of this format."""
    bound: Bound = Bound()
    timetable: Timetable | None = None
    classes: dict[Name, QueueClass] = DEFAULT_CLASSES
    """The queue classes. Those listed here replace all the built-in ones."""
    default_class: Name = "batch"
    """The class of a batch that names none."""
    backends: dict[BackendName, Declaration] = {}
    """Declarations by backend name. `*` stands for every backend that has no entry."""
    prefill: Prefill = Prefill()
    requests: RequestRules = RequestRules()
    evidence: Evidence = Evidence()

    def classes_for(self, traffic: Literal["jobs", "gateway"]) -> dict[str, QueueClass]:
        """The classes of one kind of traffic, the most urgent first."""
        ranked = sorted(self.classes.items(), key=lambda item: item[1].priority)
        return {name: found for name, found in ranked if found.traffic == traffic}

    def job_class(self, name: str) -> QueueClass:
        """The class of an existing batch. One created as its class was removed has the default."""
        found = self.classes.get(name)
        return found if found and found.traffic == "jobs" else self.classes[self.default_class]

    def declaration(self, backend: str) -> Declaration:
        names = *names_of(backend), EVERY_BACKEND
        return next((self.backends[name] for name in names if name in self.backends), _UNDECLARED)

    def engine(self, backend: str, models: Mapping[str, Any] | None) -> Engine:
        return recognise(models, self.declaration(backend).engine)

    def weights(self, backend: str, cards: Cards, model: str) -> str:
        """New weights at the old path look the same, so a declared revision counts too."""
        declared = self.declaration(backend)
        return weights_id(cards, model, [*filter(None, [declared.revision, declared.quantization])])

    def periods(self, backend: str, at: float | None) -> list[Period]:
        """The periods of the timetable that are in force on a backend at this Unix time."""
        if self.timetable is None or at is None:
            return []
        local = datetime.fromtimestamp(at, ZoneInfo(self.timetable.time_zone))
        names = set(names_of(backend))
        return [
            period
            for period in self.timetable.periods
            if period.covers(local) and names.intersection(period.backends or names)
        ]

    def holds(self, backend: str, at: float) -> bool:
        return any(period.hold for period in self.periods(backend, at))

    def bound_on(self, backend: str, at: float | None) -> Bound:
        """Without a time, it is the bound outside the timetable's periods."""
        own = self.declaration(backend).bound
        for period in self.periods(backend, at):
            # A period for all backends must not loosen one that was given a bound of its own.
            if period.bound and (period.backends or not own):
                return period.bound
        return own or self.bound

    def governor_policy(
        self, backend: str, engine: Engine = VLLM, at: float | None = None
    ) -> Policy:
        most_urgent = min(own.priority for own in self.classes_for("jobs").values())
        bound = self.bound_on(backend, at)
        return Policy(
            slowdown=bound.slowdown,
            ttft_seconds=bound.ttft_seconds,
            tpot_seconds=bound.tpot_seconds,
            max_sequences=self.declaration(backend).max_num_seqs,
            slice_tokens=self.prefill.slice_tokens,
            long_prompt_tokens=self.prefill.long_prompt_tokens,
            passing_seconds=self.prefill.passing_seconds,
            batch_priority=most_urgent if engine.takes_priority else None,
            open_requests=self.declaration(backend).open_requests,
        )


def json_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **Contract.model_json_schema(),
    }
