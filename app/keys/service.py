"""Making and revoking keys, without ever locking the operator out."""

import secrets

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.access.key_lookup import IS_VALID, hash_secret
from app.access.models import ApiKey
from app.contract.document import Contract
from app.contract.live import contract_of, live_version, take_turn
from app.http.errors import Conflict, InvalidRequest, NotFound
from app.infra.db import now
from app.infra.ids import new_id
from app.infra.services import Services
from app.keys.schemas import Key, KeyRequest, NewKey


def create_key(services: Services, caller: Caller, request: KeyRequest) -> NewKey:
    secret = f"sw-{secrets.token_urlsafe(32)}"
    with services.db.write() as session:
        take_turn(session)
        _check_classes(contract_of(live_version(session)), request)
        if _valid_key(session, ApiKey.name == request.name):
            raise Conflict(f"There is already a key named {request.name}.", code="name_taken")
        key = ApiKey(
            id=new_id("key_"),
            secret_hash=hash_secret(secret),
            hint=secret[-4:],
            created_at=now(session),
            **request.model_dump(),
        )
        session.add(key)
        if not _has_operator(services, session):
            raise Conflict(
                "The first key closes the service to everyone without one, so it has to be an "
                "operator's.",
                code="operator_key_required",
            )
        record(session, caller, "key.create", key.id, f"{key.name}, of the tenant {key.tenant}")
        return NewKey(secret=secret, **dict(Key.model_validate(key)))


def revoke_key(services: Services, caller: Caller, name_or_id: str) -> Key:
    with services.db.write() as session:
        take_turn(session)
        named = select(ApiKey).where(or_(ApiKey.id == name_or_id, ApiKey.name == name_or_id))
        key = session.scalar(named.order_by(ApiKey.id.desc()).limit(1))
        if key is None:
            raise NotFound("key", name_or_id)
        if key.revoked_at is None:
            key.revoked_at = now(session)
            if key.operator and not _has_operator(services, session):
                raise Conflict(
                    f"{key.name} is the last operator's key. Create another first.",
                    code="operator_key_required",
                )
            record(session, caller, "key.revoke", key.id, key.name)
        return Key.model_validate(key)


def list_keys(services: Services) -> list[Key]:
    with services.db.read() as session:
        return list(map(Key.model_validate, session.scalars(select(ApiKey).order_by(ApiKey.id))))


def _check_classes(contract: Contract, request: KeyRequest) -> None:
    gateway_classes = [request.gateway_class] if request.gateway_class else []
    for param, kind, wanted, known in (
        ("classes", "job", request.classes or [], contract.classes_for("jobs")),
        ("gateway_class", "gateway", gateway_classes, contract.classes_for("gateway")),
    ):
        for name in wanted:
            if name not in known:
                raise InvalidRequest(
                    f"{name} is not a {kind} class. Those are: {', '.join(known) or 'none'}.",
                    code="unknown_queue_class",
                    param=param,
                )


def _valid_key(session: Session, condition: ColumnElement[bool]) -> bool:
    return session.scalar(select(ApiKey.id).where(IS_VALID, condition).limit(1)) is not None


def _has_operator(services: Services, session: Session) -> bool:
    return bool(services.settings.operator_key) or _valid_key(session, ApiKey.operator.is_(True))
