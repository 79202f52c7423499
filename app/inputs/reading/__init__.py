"""The one reader of batch input files, for validation and for running alike.

`slackwater._shared.reading` finds a file's JSON values, `envelope` says what a value must hold
to be a request, `ignored` what it must not, `repeats` finds ids that are used twice, and
`reader` joins them.
"""

from app.inputs.reading.endpoints import ENDPOINTS, canonical_endpoint, engine_path
from app.inputs.reading.envelope import Request, ServedModels
from app.inputs.reading.reader import read_requests
from slackwater._shared.reading import Readable
from slackwater._shared.reading.limits import Limits
from slackwater._shared.reading.problems import Problem, ProblemList

__all__ = [
    "ENDPOINTS",
    "Limits",
    "Problem",
    "ProblemList",
    "Readable",
    "Request",
    "ServedModels",
    "canonical_endpoint",
    "engine_path",
    "read_requests",
]
