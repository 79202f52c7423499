from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.contract.document import Contract
from app.contract.parsing import InvalidContract, differences, digest, parse_contract, to_yaml
from app.contract.policy import Policy

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "contracts").glob("*.yaml"))
BATCH = "classes:\n  batch:\n    priority: 10\n"
FULL = "    limits: {queued_tokens: 5}\n"
BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 9)
)

BAD = {
    "a field that has gone": ("\nresume: false\n", 2, "remove it"),
    "a backend with no bound": ("backends:\n  a: {bound: {slowdown: null}}\n", 2, "at least one"),
    "unknown key": ("format: 1\nbond: {}\n", 2, "did you mean bound?"),
    "unknown nested key": (BATCH + "    limits:\n      zzz: 1\n", 5, "the keys here are open_req"),
    "unknown TGI key": ("backends:\n  a:\n    tgi:\n      max_waiting: 1\n", 4, "max_waiting_tok"),
    "wrong type": ("classes:\n  batch:\n    priority: high\n", 3, "valid integer, not 'high'"),
    "truth as a number": ("classes:\n  batch:\n    priority: yes\n", 3, "valid integer"),
    "missing key": ("\nclasses:\n  batch: {}\n", 3, "priority: this key is required"),
    "not a mapping": ("- a\n", 1, "should be a mapping"),
    "not a number": ("bound:\n  slowdown: .nan\n", 2, "finite"),
    "bad name": (BATCH + "  a b: {priority: 11}\n", 4, "pattern"),
    "repeated key": (BATCH + "    priority: 11\n", 4, "already on line 3"),
    "broken YAML": ("bound:\n  slowdown: [1\nformat: 1\n", 3, "not valid YAML"),
    "two documents": ("format: 1\n---\nformat: 1\n", 2, "single document"),
    "control character": ("\n\nformat: \x00\n", 3, "U+0000"),
    "half a character": (BATCH + '    intent: "\\ud800"\n', 4, "cannot be read"),
    "impossible date": ("\nformat: 2025-13-45\n", 2, "cannot be read as timestamp"),
    "Python tag": ("format: !!python/name:os.getcwd\n", 1, "not valid YAML"),
    "endless alias": ("bound: &a {x: *a}\n", 1, "aliases"),
    "exploding alias": (BOMB, 1, "aliases"),
    "deep nesting": ("[" * 600, 1, "nested too deeply"),
    "no bound": ("\nbound: {slowdown: null}\n", 2, "at least one"),
    "as urgent as chat": ("classes:\n  batch:\n    priority: 0\n", 3, "less urgent than chat"),
    "as urgent as an agent": (
        BATCH + "  agent: {traffic: gateway, priority: 10}\n",
        3,
        "less urgent than agent",
    ),
    "shares over 100%": (
        BATCH + "    min_share: 0.6\n  b:\n    priority: 11\n    min_share: 0.5\n",
        7,
        "110%",
    ),
    "downgrade loop": (
        BATCH + FULL + "    when_full: {action: downgrade, to: b}\n"
        "  b:\n    priority: 10\n" + FULL + "    when_full: {action: downgrade, to: batch}\n",
        5,
        "batch -> b -> batch",
    ),
    "upgrade": (
        BATCH + FULL + "    when_full: {action: downgrade, to: b}\n  b: {priority: 9}\n",
        5,
        "no downgrade",
    ),
    "downgrade to nowhere": (
        BATCH + FULL + "    when_full: {action: downgrade, to: x}\n",
        5,
        "x is",
    ),
    "reroute to nowhere": (BATCH + FULL + "    when_full: {action: reroute}\n", 5, "needs `to`"),
    "never full": (BATCH + "    when_full: {action: reject}\n", 4, "limits.queued_tokens"),
    "no default class": ("\nclasses:\n  a: {priority: 1}\n", 2, "default_class, batch"),
    "default above largest": (
        BATCH + "    limits: {max_tokens: 5, default_max_tokens: 6}\n",
        4,
        "above max_tokens",
    ),
    "share at the gateway": (
        BATCH + "  a: {traffic: gateway, priority: 0, min_share: 0.1}\n",
        4,
        "only a job class",
    ),
    "TGI settings on vLLM": ("backends:\n  a:\n    tgi: {}\n", 3, "engine: tgi"),
    "unguarded field": ("requests:\n  engine_fields:\n  - vllm_xargs\n  - top_k\n", 4, "top_k"),
}


@pytest.mark.parametrize(("text", "line", "cause"), BAD.values(), ids=BAD)
def test_a_bad_contract_is_refused_with_line_and_cause(text, line, cause):
    with pytest.raises(InvalidContract) as raised:
        parse_contract(text)
    assert raised.value.faults[0].line == line
    assert cause in str(raised.value.faults[0])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            [*"[]{}:,-?\n\t'\"", "  ", ": ", "&a ", "*a", "<<", "1", "0x", "~", "=", "\ud800"]
            + [f"!!{tag} " for tag in ("int", "bool", "float", "binary", "set", "timestamp")]
            + ["classes", "batch", "priority", "backends", "bound"]
        ),
        max_size=12,
    ).map("".join)
)
def test_any_text_is_a_contract_or_a_located_refusal(text):
    try:
        assert isinstance(parse_contract(text), Contract)
    except InvalidContract as error:
        assert all(1 <= fault.line <= text.count("\n") + 1 for fault in error.faults)


@pytest.mark.parametrize("text", ["", " \n", "# nothing\n", "---\n", "null", "\ufeff"])
def test_an_empty_file_is_refused(text):
    with pytest.raises(InvalidContract, match="empty"):
        parse_contract(text)


def test_the_default_is_the_governors():
    contract = parse_contract("{}")
    assert {name: found.priority for name, found in contract.classes.items()} == {
        "interactive": 0,
        "agent": 5,
        "review": 8,
        "batch": 10,
        "background": 20,
    }
    assert contract.governor_policy("any") == Policy()


def test_the_governor_gets_the_bound_the_prefill_and_its_own_backends_slots():
    contract = parse_contract(
        "bound: {slowdown: 2, ttft_seconds: 0.5, tpot_seconds: 0.02}\n"
        "prefill: {slice_tokens: 64, long_prompt_tokens: 128, passing_seconds: 0}\n"
        "backends: {'*': {max_num_seqs: 8}, big: {max_num_seqs: 256}, hf: {engine: tgi}}\n"
    )
    assert contract.governor_policy("big") == Policy(2, 0.5, 0.02, 256, 64, 128, 0)
    assert contract.governor_policy("big@10.0.0.7").max_sequences == 256
    assert contract.governor_policy("small").max_sequences == 8
    assert contract.engine("hf", {}).name == "tgi"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_survives_being_written_back(path):
    contract = parse_contract(path.read_text())
    assert digest(parse_contract(to_yaml(contract))) == digest(contract) != digest(Contract())


def test_layout_and_spelled_out_defaults_do_not_change_the_meaning():
    terse = parse_contract("bound: {slowdown: 2}")
    spelled = parse_contract("format: 1  # as ever\nbound:\n  slowdown: 2.0\n")
    assert digest(terse) == digest(spelled)
    assert differences(Contract(), spelled) == ["bound.slowdown: 1.25 -> 2.0"]


def test_only_the_first_of_very_many_faults_are_looked_for():
    with pytest.raises(InvalidContract) as refusal:
        parse_contract("".join(f"key{number}: 1\n" for number in range(150)))
    assert len(refusal.value.faults) == 100


def test_an_endless_number_is_not_worked_out():
    with pytest.raises(InvalidContract, match="cannot be read as int"):
        parse_contract("format: 1" + ":1" * 100)


def test_a_backend_may_have_a_bound_of_its_own():
    contract = parse_contract("{bound: {slowdown: 2}, backends: {voice: {bound: {slowdown: 1.1}}}}")
    assert [contract.governor_policy(name).slowdown for name in ("voice", "other")] == [1.1, 2]
