"""The reasons in history, as an operator reads them."""

from enum import StrEnum

from app.backends.pacing import BECAUSE_OF_CHAT, EXPLANATIONS, Reason


class Kind(StrEnum):
    IDLE = "idle"
    WORKING = "working"
    BACK_OFF = "back_off"
    HELD = "held"
    TROUBLE = "trouble"


_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*Reason, "class_ceiling", "retrying"), Kind.WORKING),
    **dict.fromkeys((*BECAUSE_OF_CHAT, Reason.OVERLOADED, "engine_slow"), Kind.BACK_OFF),
    **dict.fromkeys((Reason.CONTROL_WINDOW, "idle"), Kind.IDLE),
    **dict.fromkeys(("held", "draining"), Kind.HELD),
    Reason.STALE_METRICS: Kind.TROUBLE,
}
ORDINARY = [str(code) for code, kind in _KINDS.items() if kind in (Kind.IDLE, Kind.WORKING)]
WANTING_MORE = [code.value for code in Reason if _KINDS[code] is not Kind.TROUBLE]
_WORDS: dict[str, str] = {
    **{reason.value: words for reason, words in EXPLANATIONS.items()},
    "engine_slow": "backing off, because the backend answers our requests more slowly",
    "idle": "no batch work to send",
    "class_ceiling": "a class has as many requests open as it may",
    "retrying": "waiting to retry requests",
    "input_unreadable": "the file store does not give the requests",
    "held": "held by an operator or the timetable",
    "draining": "taken out of service",
    "backend_down": "the backend is down",
    "backend_hung": "the backend takes requests and does not answer",
    "backend_failing": "the backend fails every request",
    "backend_unauthorized": "the backend refuses its API key",
    "model_unavailable": "the backend no longer serves the model",
}


def recorded_as(reason: str, *, loaded: bool) -> str:
    """To the governor, all sent and nothing to send are the same."""
    return "idle" if reason == Reason.NO_WORK and not loaded else reason


def kind_of(reason: str) -> Kind:
    return _KINDS.get(reason, Kind.TROUBLE)


def in_words(reason: str) -> str:
    return _WORDS.get(reason, reason.replace("_", " "))
