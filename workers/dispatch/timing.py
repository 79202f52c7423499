"""The dispatcher's intervals and timeouts, kept together because they bear on each other."""

from dataclasses import dataclass

from app.backends.models import LEASE_SECONDS


@dataclass(frozen=True, slots=True)
class Timing:
    lease_s: float = LEASE_SECONDS
    renewal_interval_s: float = 1.0  # Each renewal of the lease also saves the status.
    commit_interval_s: float = 0.25  # Results are saved sooner when no more are coming.
    refresh_interval_s: float = 0.25  # A cancel or a new contract is noticed within this time.
    idle_exit_s: float = 1.0  # Staying on lets a series of small batches use one start.

    first_backoff_s: float = 1.0  # It doubles with each further attempt.
    crash_window_s: float = 0.5  # A dying engine may pass checks this long after a request broke.
    rate_limit_window_s: float = 65.0  # Once a rate limit is seen, 429 and 503 are free this long.
    check_interval_s: float = 5.0  # A healthy backend's models and health are read this often.
    outage_check_interval_s: float = 1.0  # They are read this often while the backend is down.

    hang_s: float = 30.0  # An engine with requests open is hung if nothing moves for this long.
    hang_without_metrics_s: float = 600.0  # Without /metrics, a long answer looks like a hang.
    reply_timeout_s: float = 3600.0  # One answer may take this long while the engine works.

    rebalance_after_s: float = 1.0  # Older claims may go to a backend that has run out of work.
    stall_s: float = 30.0  # A batch that sends nothing for this long gives its claims back.
