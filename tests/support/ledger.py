"""Batches put straight into the ledger, for tests that need no API and no ingest."""

from app.infra.db import now
from app.infra.ids import new_id
from app.infra.jsonlines import dump_line
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch, Lane, Request, input_folder


def seed_batch(services, bodies, *, endpoint="/v1/chat/completions", window=86400, **columns):
    """A running batch of these bodies, whose custom ids are `r0`, `r1` and so on."""
    batch_id = new_id("batch_")
    lines = [
        dump_line({"custom_id": f"r{position}", "method": "POST", "url": endpoint, "body": body})
        for position, body in enumerate(bodies)
    ]
    key = f"{input_folder(batch_id)}/0"
    services.storage.put(key, b"".join(lines))
    size = services.storage.size(key)
    wanted = [body["model"] for body in bodies]
    models = list(dict.fromkeys(wanted))
    with services.db.write() as session:
        moment = now(session)
        batch = Batch(
            id=batch_id,
            endpoint=endpoint,
            input_file_id="file-seeded",
            input_key=key,
            estimated_tokens=size // 4,
            completion_window="24h",
            status=BatchStatus.IN_PROGRESS,
            created_at=moment,
            in_progress_at=moment,
            expires_at=moment + window,
            total=len(lines),
            models=models,
            **{"tenant": "default", "queue_class": "batch", **columns},
        )
        session.add(batch)
        session.flush()
        for number, model in enumerate(models):
            count = wanted.count(model)
            session.add(
                Lane(batch_number=batch.number, number=number, model=model, unfinished=count)
            )
        offset = 0
        for position, line in enumerate(lines):
            session.add(
                Request(
                    batch_number=batch.number,
                    position=position,
                    lane=models.index(wanted[position]),
                    input_offset=offset,
                    input_length=len(line),
                )
            )
            offset += len(line)
    return batch
