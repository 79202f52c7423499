from pathlib import Path

from app.access.caller import Caller
from app.contract.declarations import launch_command, mismatches, unchecked
from app.contract.document import Declaration, TgiSettings
from app.contract.explanation import explain
from app.contract.parsing import parse_contract

EXAMPLES = Path(__file__).parents[2] / "examples" / "contracts"


def words(text, keys=None):
    sections = explain(parse_contract(text), keys)
    return "\n".join(sentence for section in sections.values() for sentence in section)


def test_it_tells_purpose_budgets_waiting_and_pressure():
    told = words((EXAMPLES / "long-document-review.yaml").read_text())
    assert "review (jobs, priority 8, the default): Contracts and reports" in told
    assert "at least 50% of the harvest. The oldest batch goes first. At most 8 open" in told
    assert "pieces of at most 1,024 tokens" in told
    assert "a prompt takes at most 2,048 tokens of a step" in told
    assert "full at 20,000,000 queued tokens. A new batch then moves to the class overnight" in told


def test_it_names_the_keys_behind_each_priority():
    keys = [
        Caller("boss", operator=True),
        Caller("bot", "ml", classes=("background",), gateway_class="agent"),
    ]
    told = words("{}", keys)
    assert "interactive (priority 0): boss (default)." in told
    assert "agent (priority 5): bot (ml)." in told
    assert "background (priority 20): boss (default), bot (ml)." in told


def test_declarations_become_the_engines_own_flags():
    vllm = Declaration(quantization="fp8", max_num_seqs=64, enable_chunked_prefill=False)
    assert launch_command(vllm) == (
        "vllm serve MODEL --quantization fp8 --scheduling-policy priority --max-num-seqs 64 "
        "--no-enable-chunked-prefill"
    )
    tgi = Declaration(engine="tgi", tgi=TgiSettings(waiting_served_ratio=0.3))
    assert launch_command(tgi).endswith("--model-id MODEL --waiting-served-ratio 0.3")
    assert "No priority is sent to hf" in words("backends: {hf: {engine: tgi}}")


def test_a_declaration_is_compared_only_with_what_was_seen():
    declared = Declaration(revision="abc", max_num_seqs=64, enable_prefix_caching=True)
    observed = Declaration(max_num_seqs=64, enable_prefix_caching=False, scheduling_policy="fcfs")
    assert mismatches(declared, observed) == [
        "the contract declares enable_prefix_caching: true, but the backend shows false"
    ]
    assert unchecked(declared, observed) == ["revision"]
