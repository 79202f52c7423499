"""The constants of pacing from outside. `docs/governor.md` says how to check a change to one."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    """Names that end in `_s` are seconds. Slack is the delay that the bound allows chat."""

    # The time budget.
    slack_used: float = 0.89
    """The rest of the slack absorbs errors in the learned costs."""
    least_slack_used: float = 0.3
    """Work goes on with this share, however erratic or slow the engine is."""
    unannounced_slack: float = 0.1
    """A chat that no gateway announced has spent this share before we know of it."""
    usual_prediction_error: float = 0.03
    prediction_error_weight: float = 4.0
    """An error beyond the usual one takes so many times itself from the slack."""
    usual_engine_slowdown: float = 1.05
    """An engine that is slower than this may be slow because of us, so we pay for the excess."""
    chat_surge: float = 1.5
    """We send nothing once chat is so much slower than usual, whatever the cause."""
    mean_to_p95_tpot: float = 0.8
    """A mean step of this share of an absolute bound keeps the 95th percentile under it."""
    median_slack_used: float = 0.75
    """Uneven delays can move a median by more than their mean."""
    tail_slack_used: float = 0.8
    """A delay also makes two chats likelier to share a step, which lengthens the tail."""
    first_step_weight: float = 1.3
    """An unannounced chat shares its first step with our work, and that is often a long step."""
    early_step_share: float = 0.012
    """Each step before our pauses take effect may add this share to a chat's whole answer."""
    few_chats: float = 0.05
    """So small a share of the chats hardly moves their median, and needs no such care."""
    rare_chats: float = 0.015
    """Delaying so small a share does not move the 95th percentile."""
    lull: float = 3.0
    """It is done in a quiet that holds so many times more of the time than of the chats."""
    chat_batching_share: float = 0.7
    """A chat's prompt pays this share of the batching overhead even without us."""
    longest_step: float = 16.0
    """A step longer than so many fixed parts would gain under 6%, and delay a first chat more."""
    slice_steps: float = 5.0
    """One slice may spend the budget of so many steps, since each slice has an overhead."""
    least_budget_share: float = 0.3
    """Between chats we keep this share of the budget beside chat, so that work never stops."""
    risk_from_s: float = 15.0
    risk_growth_s: float = 150.0
    """After a quiet of `risk_from_s`, unresumable work may grow by a fixed part in this time."""

    # Admission and preemption.
    longest_debt_steps: int = 1000
    """An overshoot is paid back for at most so many steps, so that one freeze cannot stop work."""
    long_stall_share: float = 0.03
    """Prompts that are too long for the bound fill so little time that few chats meet one."""
    cache_turnover_s: float = 240.0
    """While chat depends on cached prefixes, we fill the cache at most once in this time."""
    slot_reserve: float = 0.08
    """This share of the slots stays free, because a running request never yields to a new one."""
    kv_admit: float = 0.82
    kv_pause: float = 0.9
    """Open requests grow into the gap between the two limits on KV usage."""
    relearn_slots_s: float = 300.0
    """The number of slots is found again, since the engine may have restarted with more."""
    look_ahead: int = 8
    """One decision may pass over so many requests that do not fit, which bounds its time."""
    overshoot: float = 1.15
    """Open requests may outgrow the budget by this much, since less prefill pays it back."""
    most_restarts: int = 2
    """A request that has lost its tokens so often is left to finish, so that each one ends."""
    chat_time_weight: float = 4.0
    """A second taken from chat weighs as much as so many seconds of discarded work."""

    # Turns.
    turn_least_prompts: int = 8
    """Fewer uncached prompts are not worth the pauses that a prefill turn takes."""
    turn_prompts_ahead: int = 3
    """We cache so many times as many prompts as are decoded at once, which makes pauses rare."""
    turn_kv_share: float = 0.5
    """More prompts than this share of the KV cache might be evicted before they are decoded."""
    turn_supply_s: float = 0.3
    """A prefill turn waits this long for more work, since paused work takes time to be ready."""
    turn_credit_s: float = 1.0
    turn_debt_s: float = 5.0
    """The allowed delay is saved up for the first time at most, and overdrawn for the second."""
    slice_to_delay: float = 2.7
    """A slice may be so many mean delays long: a chat meets half of one, or the gap between two."""
    decode_turn_share: float = 0.6
    """A turn of the most efficient size gains little over this share, and delays chat unevenly."""

    # Detecting chat.
    abort_steps: int = 3
    abort_least_s: float = 0.03
    abort_most_s: float = 2.0
    """A closed request stays in the gauges for a few steps, and must not be taken for chat."""
    unstreamed_cover_s: float = 0.4
    """Unstreamed requests in transit may hide arrivals this long before we stop to look."""
    false_alarm_s: float = 1.0
    """A false alarm is not repeated in this time, so that slow streams cannot stop all sending."""
    lost_chat_s: float = 5.0
    """A chat that the gateway claims and the engine lacks is forgotten, as its end may be lost."""
    first_quiet_s: float = 3.0
    least_quiet_s: float = 15.0
    """An engine is free after the first if it never had chat, and else after the second or more."""
    arrival_memory_s: float = 600.0
    """An arrival says something about the next one for this long."""
    recent_s: float = 2.0
    usual_s: float = 45.0
    """Chat's latency is averaged over both times, and a rise shows between the two."""
    handover_s: float = 7.0
    """An engine that was quiet so lately need not be watched again by the next dispatcher."""

    # Estimating costs.
    step_noise: float = 0.08
    """One step's time is expected to be off by this share."""
    outlier_deviations: float = 2.5
    """A larger error has less weight, so that a pause of the collector teaches nothing."""
    speed_change_outliers: int = 3
    """So many outliers in a row are a change of speed, and must not be learned as one of shape."""
    settling_samples: int = 200
    """Until so many samples, the terms move because we learn and not because the engine does."""
    usual_speed_s: float = 60.0
    """A new speed becomes the usual one over this much time in steps."""
    speed_drift: float = 2e-4
    shape_drift: float = 1e-5
    """These variances a second let the terms follow a hot chip, together and one by one."""
    longest_sample_steps: int = 16
    """A prefill that is still unfinished after so many steps was aborted, and is not waited for."""
    no_decode_s: float = 30.0
    """Where nobody has generated for this long, as with embeddings, TTFT stands in for a step."""

    # Reading the metrics.
    shortest_poll_s: float = 0.025
    longest_poll_s: float = 0.12
    """Each page takes time from the API server that chat uses."""
    quick_page_s: float = 0.007
    """A slower page shows that the API server is short of CPU."""
    page_delay_weight: float = 15.0
    """We then wait so many times the excess between pages, lest reading be what slows chat."""
    stale_s: float = 1.0
    lost_s: float = 10.0
    """Without a reading, sending stops after the first time and goes by timings after the other."""
    replica_restarts: int = 3
    replica_restarts_s: float = 20.0
    """No engine restarts so often in this time, so the pages come from several replicas."""
    missing_streams_s: float = 3.0
    """Gauges that lack our streams for this long belong to another replica."""
    replicas_s: float = 300.0
    """A URL counts as several replicas for this long after the last sign of it."""

    # Pacing by our own timings.
    round_s: float = 0.5
    """The limit changes once in this time, so that each change is judged on several tokens."""
    baseline_s: float = 60.0
    baseline_rise: float = 1.15
    """One request runs alone this often. Chat may slow it, so the baseline rises by little."""
    rest_s: float = 3.0
    """Nothing is sent for this long when even one request alone breaks an absolute bound."""
    jitter_s: float = 0.001
    """So much of a token's time may be the network's doing."""

    # Pacing by the number of requests.
    load_poll_s: float = 0.05
    finished_shows_s: float = 0.05
    """A router may count a request for this long after we have its answer."""
    router_imbalance: int = 128
    """This is twice the lead at which `vllm-router` by default turns to another replica."""
    shared_slack: float = 0.5
    """Shared time falls on few chats, so spending all of the slack on it would break the tail."""
    shared_credit_s: float = 0.5
    """No more is saved up, or it would come out as a burst."""
    slowdown_if_unset: float = 1.25
    """An absolute bound says nothing here, since chat's latency is not known."""
    gap_wait_s: float = 30.0
    """Work waits this long for a gap in chat, and then goes on beside it."""
    load_growth: float = 0.25
    """With chat gone, each round without a queue adds this share of the open requests."""


TUNING = Tuning()
