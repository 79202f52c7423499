"""Encrypt the frames that pass through Redis, which may write whatever it holds to its disk.

The two ends of a pipe agree on keys that exist only in their memory, and end with the pipe. This
hides what Redis stores. It does not tell either end who the other is, which is left to Redis's
password and TLS.
"""

from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES, _NONCE_BYTES = 32, 12


class Seal:
    """One end. Give `public_key` to the other, and `agree` with the other's."""

    def __init__(self) -> None:
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw()
        self._sent, self._received = count(), count()

    def agree(self, other_key: bytes) -> None:
        try:
            secret = self._private_key.exchange(X25519PublicKey.from_public_bytes(other_key))
        except ValueError:
            raise ConnectionError("The other end gave no key") from None
        # Each direction has a key of its own, since both count their nonces from zero.
        self._sealing, self._opening = (
            AESGCM(HKDF(SHA256(), _KEY_BYTES, salt=None, info=sender).derive(secret))
            for sender in (self.public_key, other_key)
        )

    def close(self, frame: bytes) -> bytes:
        return self._sealing.encrypt(next(self._sent).to_bytes(_NONCE_BYTES), frame, None)

    def open(self, sealed: bytes) -> bytes:
        try:
            return self._opening.decrypt(next(self._received).to_bytes(_NONCE_BYTES), sealed, None)
        except InvalidTag:
            raise ConnectionError("A frame was lost or changed") from None
