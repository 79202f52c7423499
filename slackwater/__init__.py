"""Submit batch jobs to a Slackwater service and read their results."""

from slackwater._async import AsyncJob, get_batch_async, submit_batch_async, submit_table_async
from slackwater._errors import BatchFailedError, SlackwaterError
from slackwater._estimate import Estimate, estimate_batch
from slackwater._job import Job, get_batch, list_batches
from slackwater._result import Result
from slackwater._status import Forecast, Problem, Status
from slackwater._submit import submit_batch, submit_table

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
