"""Which failures the SDK repeats, and for how long."""

from types import SimpleNamespace

import httpx2
import openai
import pytest

from slackwater import SlackwaterError
from slackwater._http import connection as _connection


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(_connection, "sleep", lambda seconds: seconds and taken.append(seconds))
    # Its patience then runs out by the pauses alone, and not by how slow this machine is.
    monkeypatch.setattr(_connection, "time", SimpleNamespace(monotonic=lambda: len(taken) / 1000))
    return taken


def call(statuses, **options):
    left = list(statuses)

    def request(_):
        if not left:
            return "answer"
        reply = httpx2.Response(left.pop(0), request=httpx2.Request("GET", "http://127.0.0.1"))
        raise openai.APIStatusError("", response=reply, body={"message": "No."})

    return _connection.Connection("http://127.0.0.1").call(request, **options)


def test_passing_failures_are_waited_out_with_bounded_pauses(pauses):
    assert call([503] * 2000 + [500] * 3) == "answer"
    assert len(pauses) == 2003 and 0.1 <= min(pauses) <= max(pauses) <= 3


@pytest.mark.parametrize("statuses", [[404], [503, 429], [500, 503, 500, 500, 500]])
def test_a_refusal_or_a_fourth_500_is_final(pauses, statuses):
    with pytest.raises(SlackwaterError, match="No"):
        call(statuses)
    assert len(pauses) == len(statuses) - 1


def test_a_deadline_ends_the_wait(pauses):
    with pytest.raises(TimeoutError, match="No"):
        call([503], deadline=0)
