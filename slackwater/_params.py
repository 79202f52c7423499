"""Keywords that go into each request's body. vLLM ignores one that it does not know."""

import difflib
import warnings
from collections.abc import Iterable

_OPTIONS = ["endpoint", "queue_class", "name", "completion_window", "base_url", "api_key"]
_MEANT = {
    "limit": "To try a few rows, pass first=.",
    "system": "Put a system message in each request, or use submit_table().",
    "system_prompt": "submit_table() takes system=.",
    "schema": "Pass response_format=.",
}
# Those of vLLM 0.32, on all the routes that a batch can run.
ENGINE_FIELDS = frozenset(
    """
    add_generation_prompt add_special_tokens allowed_token_ids background bad_words cache_salt
    chat_template chat_template_kwargs continue_final_message data_1 data_2 dimensions documents
    ec_transfer_params echo embed_dtype enable_response_messages encoding_format endianness
    extra_body frequency_penalty ignore_eos include include_reasoning include_stop_str_in_output
    input instruction instructions items kv_transfer_params length_penalty logit_bias
    logprob_token_ids logprobs max_completion_tokens max_output_tokens max_tokens max_tokens_per_doc
    max_tokens_per_query max_tool_calls media_io_kwargs messages metadata min_p min_tokens
    mm_payload mm_processor_kwargs model n padding parallel_tool_calls presence_penalty
    previous_input_messages previous_response_id priority prompt prompt_cache_key prompt_embeds
    prompt_logprobs queries query reasoning reasoning_effort repetition_detection repetition_penalty
    request_id response_format return_mm_kwargs return_prompt_text return_token_ids
    return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start seed service_tier
    session_id skip_special_tokens spaces_between_special_tokens stop stop_token_ids store stream
    stream_interval stream_options structured_outputs suffix temperature text text_1 text_2
    thinking_token_budget tool_choice tools top_k top_logprobs top_n top_p truncate_prompt_tokens
    truncation truncation_side use_activation use_beam_search user vllm_xargs watermarking
    """.split()  # noqa: SIM905
)


def check_params(params: Iterable[str]) -> None:
    for param in params:
        close = difflib.get_close_matches(param, _OPTIONS, cutoff=0.85)
        if close or param == "url":
            meant = close[0] if close else "base_url or endpoint"
            raise TypeError(f"There is no option {param!r}. Did you mean {meant}?")
        if param not in ENGINE_FIELDS:
            warnings.warn(
                f"{param}= is no option of Slackwater's and no known field of vLLM's. It is added "
                f"to each request, where it will probably do nothing. {_hint(param)}".strip(),
                stacklevel=5,
            )


def _hint(param: str) -> str:
    close = difflib.get_close_matches(param, [*ENGINE_FIELDS, "first", "group_prefixes"], 1, 0.8)
    return _MEANT.get(param, f"Did you mean {close[0]}?" if close else "")
