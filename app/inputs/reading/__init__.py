"""The one reader of batch input files, for validation and for running alike."""

from app.inputs.reading.endpoints import ENDPOINTS, canonical_endpoint, engine_path
from app.inputs.reading.envelope import ServedModels
from app.inputs.reading.reader import read_requests

__all__ = ["ENDPOINTS", "ServedModels", "canonical_endpoint", "engine_path", "read_requests"]
