"""What a step costs an engine. Its governor learns the terms, and saves them with the backend."""

from typing import Any, NamedTuple

# A full engine is taken to share each step between so many, until its slots are known.
_USUAL_SEQUENCES = 128


class Costs(NamedTuple):
    """The seconds that an empty step takes, and that each token in it adds."""

    step: float
    prompt: float
    output: float

    def seconds(self, prompt_tokens: float, output_tokens: float, sequences: float) -> float:
        """How long so many tokens take, with so many sequences sharing each step."""
        return prompt_tokens * self.prompt + output_tokens * (self.output + self.step / sequences)


def learned_costs(learned: dict[str, Any] | None) -> Costs | None:
    """From what `Pacing.learned()` returned, if it has seen the engine at work."""
    terms = (learned or {}).get("step_costs")
    return Costs(*terms) if terms else None


def engine_seconds(learned: dict[str, Any] | None, prompt: float, output: float) -> float | None:
    """Estimate how long a full engine would take for so many tokens."""
    if not (costs := learned_costs(learned)):
        return None
    sequences = (learned or {}).get("slots") or _USUAL_SEQUENCES
    return costs.seconds(prompt, output, sequences)
