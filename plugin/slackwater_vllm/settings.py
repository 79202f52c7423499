"""What the plugin has to know of the contract, and how that reaches it.

vLLM has no route to its scheduler. So the settings travel as the `cache_salt` of one tiny request,
since that field arrives unchanged for every kind of model. Any caller can set a salt, so they are
signed with a key that only the operator has.
"""

import hmac
import os
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from math import inf

SALT_PREFIX = "slackwater-settings:"
KEY_VARIABLE = "SLACKWATER_PLUGIN_KEY"
MOST_TOKENS = 2**31

# The time of signing, and then the fields in their order. vLLM takes salts of up to 128 characters.
_LAYOUT = struct.Struct("!dIdddIIdHIH")
_SIGNATURE_BYTES = 16
# The clocks of the service and of the engine may differ by so much.
_FRESH_SECONDS = 300.0


def operator_key() -> str:
    """Empty if there is none."""
    return os.environ.get(KEY_VARIABLE, "").strip()


@dataclass(frozen=True, slots=True)
class PluginSettings:
    """The defaults are those of the default contract. Each bound that is set has to hold."""

    batch_priority: int = 8
    """Requests with this priority number or a higher one are batch work. The rest are chat."""
    slowdown: float | None = 1.25
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    slice_tokens: int | None = None
    """The largest piece of a long batch prompt in one step."""
    long_prompt_tokens: int | None = None
    """A prompt up to this length is short."""
    passing_seconds: float = 10.0
    """How long short prompts may pass a long one."""
    allowance_permille: int = 1000
    """How much of the bound to spend, in thousandths of what is predicted to be safe."""
    hold_from: int = 0
    hold_seconds: int = 0
    """A control window, in which no batch work runs. It begins by the signer's Unix time."""

    @classmethod
    def from_numbers(cls, numbers: Mapping[str, float]) -> "PluginSettings":
        """From the fields by name, where 0 stands for None."""
        return cls(
            batch_priority=int(numbers.get("batch_priority", 0)),
            slowdown=numbers.get("slowdown") or None,
            ttft_seconds=numbers.get("ttft_seconds") or None,
            tpot_seconds=numbers.get("tpot_seconds") or None,
            slice_tokens=int(numbers.get("slice_tokens", 0)) or None,
            long_prompt_tokens=int(numbers.get("long_prompt_tokens", 0)) or None,
            passing_seconds=numbers.get("passing_seconds", 0.0),
            allowance_permille=int(numbers.get("allowance_permille", 1000)),
            hold_from=int(numbers.get("hold_from", 0)),
            hold_seconds=int(numbers.get("hold_seconds", 0)),
        )

    def protects_like(self, other: "PluginSettings") -> bool:
        """Whether these hold back all that `other` calls batch work, at least as strictly."""
        return self.batch_priority <= other.batch_priority and all(
            (getattr(self, bound) or inf) <= (getattr(other, bound) or inf)
            for bound in ("slowdown", "ttft_seconds", "tpot_seconds", "allowance_permille")
        )

    def to_salt(self, key: str, unix_time: float) -> str:
        payload = _LAYOUT.pack(unix_time, *(value or 0 for value in astuple(self)))
        return SALT_PREFIX + urlsafe_b64encode(payload + _signature(key, payload)).decode()


class SettingsVerifier:
    """Takes settings only from the operator, and never an older copy that is sent again."""

    def __init__(self, key: str) -> None:
        self._key, self.signed_at = key, -inf

    def read(self, salt: str | None, unix_time: float) -> PluginSettings | None:
        if not (self._key and salt and salt.startswith(SALT_PREFIX)):
            return None
        try:
            signed = urlsafe_b64decode(salt.removeprefix(SALT_PREFIX))
        except ValueError:
            return None
        payload, signature = signed[: _LAYOUT.size], signed[_LAYOUT.size :]
        if not hmac.compare_digest(signature, _signature(self._key, payload)):
            return None
        signed_at, *values = _LAYOUT.unpack(payload)
        if signed_at < self.signed_at or abs(unix_time - signed_at) > _FRESH_SECONDS:
            return None
        self.signed_at = signed_at
        return PluginSettings.from_numbers(
            dict(zip(PluginSettings.__match_args__, values, strict=True))
        )


def _signature(key: str, payload: bytes) -> bytes:
    return hmac.digest(os.fsencode(key), payload, "sha256")[:_SIGNATURE_BYTES]
