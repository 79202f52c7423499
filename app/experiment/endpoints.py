from fastapi import APIRouter

from app.access.auth import Operator
from app.experiment import proofs
from app.experiment.proofs import ProofObject, ProofRequest
from app.http.dependencies import ServicesDep
from app.http.shapes import Name

router = APIRouter(prefix="/slackwater/v1/proofs", tags=["Report"])


@router.post("")
def start_proof(services: ServicesDep, caller: Operator, request: ProofRequest) -> ProofObject:
    """Measure chat's slowdown now. It stops unless it is renewed every 30 s."""
    with services.db.write() as session:
        return proofs.view(session, proofs.start(session, caller, request))


@router.get("/{proof_id}")
def get_proof(proof_id: Name, services: ServicesDep, _: Operator) -> ProofObject:
    with services.db.read() as session:
        return proofs.view(session, proofs.find(session, proof_id))


@router.post("/{proof_id}/renew")
def renew_proof(proof_id: Name, services: ServicesDep, caller: Operator) -> ProofObject:
    with services.db.write() as session:
        proofs.run_on(session, proofs.find(session, proof_id))
    return get_proof(proof_id, services, caller)


@router.post("/{proof_id}/stop")
def stop_proof(proof_id: Name, services: ServicesDep, caller: Operator) -> ProofObject:
    with services.db.write() as session:
        proofs.run_on(session, proofs.find(session, proof_id), seconds=0)
    return get_proof(proof_id, services, caller)
