"""From a secret to its caller: in SQL, or in memory for the gateway and for flex requests."""

import hashlib
from collections.abc import Mapping

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from app.access.caller import LOCAL_CALLER, Caller
from app.access.local import keyless_refusal
from app.access.models import ApiKey
from app.access.peers import Peer
from app.http.errors import Unauthenticated
from app.infra.db import Database

ENVIRONMENT_OPERATOR = Caller(name="SLACKWATER_OPERATOR_KEY", operator=True)
IS_VALID = ApiKey.revoked_at.is_(None)
_ANY_KEY = select(ApiKey.id).limit(1)


def hash_secret(secret: str) -> str:
    """Stored secrets are 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def has_keys(session: Session, operator_key: str | None) -> bool:
    return bool(operator_key or session.connection().scalar(_ANY_KEY))


def callers_by_hash(
    session: Session, operator_key: str | None, *only: ColumnElement[bool]
) -> dict[str, Caller]:
    keys = session.scalars(select(ApiKey).where(IS_VALID, *only).order_by(ApiKey.id))
    first = {hash_secret(operator_key): ENVIRONMENT_OPERATOR} if operator_key else {}
    return first | {key.secret_hash: key.caller() for key in keys}


class KeyRing:
    """A copy of the keys, so that chat neither waits for the database nor fails with it."""

    def __init__(self, db: Database, operator_key: str | None) -> None:
        self._db = db
        self._operator_key = operator_key
        self._callers: dict[str, Caller] = {}
        self.is_open = False
        """The service has no keys. Before the first refresh, nobody is let in."""

    def refresh(self) -> None:
        with self._db.read() as session:
            self._callers = callers_by_hash(session, self._operator_key)
            self.is_open = not has_keys(session, self._operator_key)

    def caller_of(self, peer: Peer, headers: Mapping[str, str]) -> Caller:
        """Raise an `ApiError` for a request that has none."""
        if self.is_open:
            if refusal := keyless_refusal(peer, headers):
                raise refusal
            return LOCAL_CALLER
        # Anthropic's clients send their key in a header of their own.
        given = headers.get("Authorization") or f"Bearer {headers.get('X-Api-Key', '')}"
        scheme, _, secret = given.partition(" ")
        caller = self._callers.get(hash_secret(secret.strip()))
        if caller is None or scheme.lower() != "bearer":
            raise Unauthenticated
        return caller
