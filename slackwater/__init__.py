"""Submit batch jobs to a Slackwater service and read their results."""

from slackwater._http.errors import BatchFailedError, SlackwaterError
from slackwater._jobs.asynchronous import (
    AsyncJob,
    get_batch_async,
    submit_batch_async,
    submit_table_async,
)
from slackwater._jobs.estimate import Estimate, estimate_batch
from slackwater._jobs.job import Job
from slackwater._jobs.submit import get_batch, list_batches, submit_batch, submit_table
from slackwater._shared.results.result import Result
from slackwater._shared.results.status import Forecast, Problem, Status

__all__ = [
    "AsyncJob",
    "BatchFailedError",
    "Estimate",
    "Forecast",
    "Job",
    "Problem",
    "Result",
    "SlackwaterError",
    "Status",
    "estimate_batch",
    "get_batch",
    "get_batch_async",
    "list_batches",
    "submit_batch",
    "submit_batch_async",
    "submit_table",
    "submit_table_async",
]
