"""A batch's row quotes its requests, in errors and warnings. Those must go when its files do."""

from collections import Counter

from app.ledger.models import Batch

_ERASED = "The message was deleted along with the batch's files."


def erase_quotations(batch: Batch) -> None:
    """Codes, counts and line numbers stay."""
    counts: Counter[str] = Counter()
    for group in batch.error_groups:
        counts[group["code"]] += group["count"]
    batch.error_groups = [
        {"code": code, "message": _ERASED, "count": count, "custom_id": ""}
        for code, count in counts.most_common()
    ]
    batch.problems = batch.problems and [
        problem | {"message": _ERASED, "param": None} for problem in batch.problems
    ]
    batch.input_warning = None
