"""A proof runs the experiment now, half of the time in control, for as long as it is renewed."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.backends.addresses import is_chosen
from app.backends.costs import engine_seconds
from app.backends.models import Backend
from app.backends.repository import list_backends
from app.experiment import store
from app.experiment.blocks import Windows
from app.experiment.models import Proof
from app.experiment.slowdown import Slowdown, measure
from app.http.durations import parse_duration
from app.http.errors import Conflict, NotFound
from app.infra.db import now
from app.infra.ids import new_id

# A client that has been killed leaves its proof running for no longer than this.
_RENEWAL_SECONDS = 30.0
# Fewer blocks cannot give an interval, since chance orders their two windows alike too often.
_LEAST_BLOCKS = 6


class ProofRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    duration: Annotated[str, Field(max_length=64, description="Up to `1d`.")] = "10m"
    backend: Annotated[str | None, Field(description="A backend or a group. Null is all.")] = None
    chats_per_second: Annotated[
        float | None, Field(gt=0, le=100, description="Of its own, to each backend.")
    ] = None


class BackendProof(Slowdown):
    name: str
    more_seconds: int | None = Field(description="About how much longer a verdict needs.")
    tokens_per_second: float | None = Field(description="Of batch work, outside control windows.")
    harvest: float | None = Field(description="That as a share of a full engine's. An estimate.")
    warnings: list[str]
    schedule: list[Windows] = Field(description="With these, a client can check the figures.")


class ProofObject(BaseModel):
    id: str
    began_at: float
    ends_at: float
    seconds: float = Field(description="For how long it has run.")
    running: bool
    backends: list[BackendProof]


def start(session: Session, caller: Caller, request: ProofRequest) -> Proof:
    seconds, name = parse_duration(request.duration, param="duration", most_days=1), request.backend
    named = [backend for backend in list_backends(session) if is_chosen(backend.name, name)]
    if name and not named:
        raise NotFound("backend", name, param="backend")
    if not (names := [backend.name for backend in named if backend.takes_work]):
        raise Conflict("No backend takes batch work now. `slackwater backends` says why.")
    if any(set(other.backends) & set(names) for other in store.running_proofs(session)):
        raise Conflict("Another proof is running on these backends. Wait for it to end.")
    moment = now(session)
    proof = Proof(
        id=new_id("proof_"),
        backends=names,
        chats_per_second=request.chats_per_second,
        began_at=moment,
        ends_at=moment + seconds,
        renewed_until=moment + min(seconds, _RENEWAL_SECONDS),
    )
    session.add(proof)
    record(session, caller, "proof.start", proof.id, request.duration)
    return proof


def find(session: Session, proof_id: str) -> Proof:
    if proof := session.get(Proof, proof_id):
        return proof
    raise NotFound("proof", proof_id)


def run_on(session: Session, proof: Proof, seconds: float = _RENEWAL_SECONDS) -> None:
    """Let it run for so long from now, unless it has ended."""
    if proof.renewed_until > (moment := now(session)):
        proof.renewed_until = min(moment + seconds, proof.ends_at)


def view(session: Session, proof: Proof) -> ProofObject:
    moment = now(session)
    seconds = min(moment, proof.renewed_until) - proof.began_at
    backends = [backend for backend in list_backends(session) if backend.name in proof.backends]
    return ProofObject(
        id=proof.id,
        began_at=proof.began_at,
        ends_at=proof.ends_at,
        seconds=round(seconds, 1),
        running=moment < proof.renewed_until,
        backends=[_of_backend(session, backend, proof.began_at, seconds) for backend in backends],
    )


def _of_backend(session: Session, backend: Backend, since: float, seconds: float) -> BackendProof:
    blocks = store.blocks_of(session, backend.name, since, since + seconds)
    found, batch_s = measure(blocks), sum(block.batch_seconds for block in blocks)
    tokens = sum(b.input_tokens for b in blocks), sum(b.output_tokens for b in blocks)
    used_s = engine_seconds(backend.learned, *tokens)
    growth = max(found.growth_needed(), (_LEAST_BLOCKS + 1) / max(1, len(blocks)), 1.25)
    can_grow = found.verdict == "unclear" and found.control_chats
    return BackendProof(
        **dict(found),
        name=backend.name,
        more_seconds=round(seconds * (growth - 1)) if can_grow else None,
        tokens_per_second=round(sum(tokens) / batch_s, 1) if blocks else None,
        harvest=round(min(1.0, used_s / batch_s), 3) if blocks and used_s is not None else None,
        warnings=(backend.status or {}).get("warnings", []),
        schedule=[Windows(**dict(block)) for block in blocks],
    )
