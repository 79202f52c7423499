"""The timetable: its hours across changes of the clocks, its holds, and its errors."""

import random
import time
from datetime import datetime

import pytest

from app.contract.explanation import explain
from app.contract.measurements import HARVEST, TPOT, measured, record_measurement
from app.contract.parsing import InvalidContract, parse_contract, to_yaml
from app.contract.timetable import holds_between
from app.fleet.timetable import follow_timetable
from app.ledger import ledger
from tests.support.rig import lost_wake_ups, rig  # noqa: F401
from tests.support.stack import chat_lines
from workers.dispatch.flex import read_demand

CONTRACT = "/slackwater/v1/contract"


def text(*periods, zone="Europe/Berlin"):
    return f"timetable:\n  time_zone: {zone}\n  periods:\n" + "".join(
        f"    - {{{period}}}\n" for period in periods
    )


def at(moment):
    return datetime.fromisoformat(moment).timestamp()


def apply(http, document):
    version = http.get(CONTRACT).json()["version"]
    reply = http.post(f"{CONTRACT}/apply", json={"text": document, "base_version": version})
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize(
    ("period", "day", "holds"),
    [
        ("days: [mon], hours: 9:00-18:00", "2027-03-22", [("22T09:00+01", "22T18:00+01")]),
        ("days: [mon], hours: 9:00-18:00", "2027-03-29", [("29T09:00+02", "29T18:00+02")]),
        ("days: [sat], hours: 22:00-06:00", "2027-03-27", [("27T22:00+01", "28T06:00+02")]),
        ("days: [sun], hours: 22:00-00:00", "2027-03-21", [("21T22:00+01", "22T00:00+01")]),
        ("days: [sun], hours: 02:30-04:07", "2027-03-27", [("28T03:00+02", "28T04:07+02")]),
        ("days: [sun], hours: 02:10-02:50", "2027-03-27", []),
        ("days: [sun]", "2026-10-24", [("25T00:00+02", "26T00:00+01")]),
        (
            "days: [sun], hours: 01:00-02:30",
            "2026-10-24",
            [("25T01:00+02", "25T02:30+02"), ("25T02:00+01", "25T02:30+01")],
        ),
    ],
)
def test_hours_follow_the_clocks_of_the_zone(period, day, holds):
    contract, start = parse_contract(text(f"{period}, hold: true")), at(f"{day}T00:00Z")
    assert list(holds_between(contract, "a", start, start + 2 * 86400)) == [
        (at(day[:8] + begin), at(day[:8] + end)) for begin, end in holds
    ]


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_the_holds_agree_with_what_is_in_force_at_every_minute(zone):
    draw = random.Random(zone)
    clocks = [f"{draw.randrange(24)}:{draw.randrange(60):02}" for _ in range(4)]
    periods = "hours: {}-{}, hold: true|hours: {}-{}, bound: {{slowdown: 2}}".format(*clocks)
    contract = parse_contract(text(*periods.split("|"), zone=zone))
    for start in at("2027-03-13T00:00Z"), at("2027-04-03T00:00Z"):
        found = list(holds_between(contract, "a", start, start + 2 * 86400))
        assert found
        for moment in range(int(start), int(start) + 2 * 86400, 60):
            assert any(begin <= moment < end for begin, end in found) == contract.holds("a", moment)


def test_a_backend_keeps_its_own_bound_unless_a_period_names_it():
    contract = parse_contract(
        text(
            "hours: 22:00-06:00, backends: [pool], bound: {slowdown: 3}",
            "hours: 20:00-06:00, bound: {slowdown: 2}",
        )
        + "backends: {voice: {bound: {slowdown: 1.1}}, pool: {bound: {slowdown: 1.2}}}"
    )

    def slowdowns(moment):
        names = "a", "voice", "pool@10.0.0.1"
        return [contract.governor_policy(name, at=moment).slowdown for name in names]

    assert slowdowns(at("2027-01-04T23:00+01")) == [2, 1.1, 3]
    assert slowdowns(at("2027-01-04T12:00+01")) == slowdowns(None) == [1.25, 1.1, 1.2]
    assert parse_contract(to_yaml(contract)) == contract
    promise = explain(contract, None)["The promise to chat"]
    assert promise[-2].startswith(
        "Every day, 22:00-06:00 (Europe/Berlin), batch work on pool keeps"
    )


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        (text("hold: true", zone="Europe/Berln"), "line 2: .* such as Europe/Berlin"),
        (text("hold: true", zone="../../etc/passwd"), "line 2: .* not the name of a time zone"),
        (text("hold: true", "hours: 18:00, hold: true"), "line 5: .* such as 09:00-18:00"),
        (text("hours: 9-17, hold: true"), "line 4: .* such as 09:00-18:00"),
        (text("hours: 09:00-9:00, hold: true"), "ends as it begins"),
        (text("days: [monday], hold: true"), "should be 'mon', "),
        (text("day: [mon], hold: true"), "did you mean days"),
        (text("bound: {slowdwn: 2}"), "did you mean slowdown"),
        (text("bound: {slowdown: null}"), "set at least one"),
        (text("days: [mon]"), "either `hold: true` or a `bound`"),
        (text("hold: true, bound: {}"), "either `hold: true` or a `bound`"),
    ],
)
def test_a_fault_is_named_with_its_line(document, problem):
    with pytest.raises(InvalidContract, match=problem):
        parse_contract(document)


def test_a_hold_stops_batches_and_flex_says_until_when_and_ends_by_itself(rig, services):  # noqa: F811
    batch_id = rig.start(chat_lines(4))
    rig.claim(1)
    rig.add_backend(name="b")
    apply(rig.http, text("days: [mon], hours: 09:00-18:00, backends: [a, c], hold: true"))
    assert "a period for c, but no backend" in rig.http.get(CONTRACT).json()["warnings"][0]

    def stopped():
        batches = ledger.open_batches(services.db, "a", ["test-model"])
        return not batches, read_demand(services.db, "a", ["test-model"]).held

    follow_timetable(services, at("2027-01-04T09:00+01"))
    fleet = rig.http.post("/slackwater/v1/release").json()["data"]
    assert [backend["state"] for backend in fleet] == ["held", "active"]
    assert stopped() == (True, True)
    rig.http.post("/slackwater/v1/hold", json={"backend": "b"})
    assert rig.batch(batch_id)["slackwater"]["waiting"]["message"] == (
        "the timetable holds batch work until Monday 18:00 CET"
    )

    follow_timetable(services, at("2027-01-04T18:00+01"))
    assert stopped() == (False, False)
    fleet = rig.http.get("/slackwater/v1/backends").json()["data"]
    assert [backend["stops"] for backend in fleet] == [[], ["hold:own"]]


def test_what_a_timetable_changes_is_not_a_regression(http, services):
    def observe(version, tpot, tokens):
        with services.db.write() as session:
            record_measurement(session, version, "a", 40, {TPOT: tpot, HARVEST: tokens})
            return measured(session, version)

    observe(0, 0.02, 100)
    apply(http, text("bound: {slowdown: 3}"))
    assert observe(1, 0.06, 300) == {}
    # Only the busy hours are measured now, and the version before them had all hours.
    later = time.strftime("%a", time.gmtime(time.time() + 2 * 86400)).lower()
    apply(http, text(f"days: [{later}], bound: {{slowdown: 3}}", zone="UTC"))
    assert observe(2, 0.03, 20) and http.get(CONTRACT).json()["regressions"] == []
    apply(http, http.get(CONTRACT).json()["text"] + "prefill: {slice_tokens: 8000}")
    observe(3, 0.06, 20)
    assert "went from 30 to 60 ms" in http.get(CONTRACT).json()["regressions"][0]
