"""Keys of a request that the engine would ignore, so that it would answer another question."""

from collections.abc import Collection
from typing import Any

from app.contract.guard import ENGINE_FIELDS
from app.inputs.reading.endpoints import engine_path
from slackwater._shared.reading.problems import Refusal
from slackwater._shared.requests.fields import FIELDS, why_ignored

# Any other field beside the body is the user's own note, such as a row's label.
_SETTINGS = frozenset(
    """
    bad_words best_of chat_template_kwargs dimensions echo encoding_format extra_body
    frequency_penalty guided_choice guided_grammar guided_json guided_regex ignore_eos instructions
    logit_bias logprobs max_completion_tokens max_new_tokens max_output_tokens max_tokens min_p
    min_tokens n parallel_tool_calls presence_penalty prompt_logprobs reasoning_effort
    repetition_penalty response_format seed stop stop_sequences stop_token_ids structured_outputs
    system system_prompt temperature tool_choice tools top_k top_logprobs top_n top_p
    truncate_prompt_tokens
    """.split()  # noqa: SIM905
)


class IgnoredKeys:
    def __init__(self, extra_fields: Collection[str]) -> None:
        # The contract decides on the engine's own controls, for each request alone.
        self._allowed = ENGINE_FIELDS.union(extra_fields)

    def refuse(self, endpoint: str, row: dict[str, Any], body: dict[str, Any]) -> None:
        for name in sorted(_SETTINGS.intersection(row)):
            if row[name] not in (None, body.get(name)):
                message = (
                    f'"{name}" stands beside "body", where it would be ignored. Move it into '
                    '"body", or give it another name if it is a note of your own.'
                )
                raise Refusal("unknown_parameter", message, name)
        path = engine_path(endpoint, body)
        if cause := why_ignored(path if path in FIELDS else endpoint, body, self._allowed):
            advice = "If your engine reads it, the contract can list it in requests.extra_fields."
            raise Refusal("unknown_parameter", f"{cause} {advice}", "body")
