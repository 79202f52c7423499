"""The fields that vLLM reads on each route. It accepts any other, and ignores it without a word."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

SKIP_FIELD = "slackwater_skip"
"""A body with this field is never sent. It fails, with the field's text as its error."""

TOKEN_LIMITS = {
    "/v1/chat/completions": ("max_tokens", "max_completion_tokens"),
    "/v1/completions": ("max_tokens",),
    "/v1/responses": ("max_output_tokens",),
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These serve a vendor's billing, caching and records, and no answer depends on them.
_WITHOUT_EFFECT = _names("""
    metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier store user
""")
# The lists follow the request classes of vLLM 0.32, and a test holds them to a real server's.
_EVERYWHERE = _WITHOUT_EFFECT | _names(f"""
    {SKIP_FIELD} cache_salt extra_body model priority request_id stream stream_options
""")
_GENERATING = _EVERYWHERE | _names("""
    ec_transfer_params frequency_penalty ignore_eos include_stop_str_in_output kv_transfer_params
    logit_bias min_p mm_payload presence_penalty repetition_penalty return_mm_kwargs seed session_id
    skip_special_tokens stop stop_token_ids structured_outputs temperature top_k top_p vllm_xargs
    watermarking
""")
_COMPLETING = _GENERATING | _names("""
    add_special_tokens allowed_token_ids bad_words echo length_penalty logprob_token_ids logprobs
    max_tokens min_tokens n prompt_logprobs repetition_detection response_format return_token_ids
    return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start
    spaces_between_special_tokens stream_interval thinking_token_budget truncate_prompt_tokens
    truncation_side use_beam_search
""")
_POOLING = _EVERYWHERE | _names("""
    chat_template_kwargs mm_processor_kwargs padding truncate_prompt_tokens truncation_side
    use_activation
""")
_CLASSIFYING = _POOLING | _names("""
    add_generation_prompt add_special_tokens chat_template continue_final_message input
    media_io_kwargs messages
""")
_SCORING = _POOLING | _names("documents instruction max_tokens_per_doc max_tokens_per_query")
FIELDS = {
    "/v1/chat/completions": _COMPLETING
    | _names("""
        add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
        include_reasoning max_completion_tokens media_io_kwargs messages mm_processor_kwargs
        parallel_tool_calls reasoning_effort return_prompt_text tool_choice tools top_logprobs
    """),
    "/v1/completions": _COMPLETING | _names("prompt prompt_embeds suffix"),
    "/v1/responses": _GENERATING
    | _names("""
        background chat_template_kwargs enable_response_messages include include_reasoning input
        instructions max_output_tokens max_tool_calls media_io_kwargs mm_processor_kwargs
        parallel_tool_calls previous_input_messages previous_response_id prompt reasoning text
        tool_choice tools top_logprobs truncation
    """),
    "/v1/embeddings": _CLASSIFYING | _names("dimensions embed_dtype encoding_format endianness"),
    "/v1/classify": _CLASSIFYING,
    "/v1/score": _SCORING | _names("data_1 data_2 items queries text_1 text_2"),
    "/v1/rerank": _SCORING | _names("query return_documents top_n"),
}
ANY_ROUTE: frozenset[str] = frozenset().union(*FIELDS.values())

# The last three come with a reply that is passed back as a turn of the conversation.
_IN_MESSAGE = _names("""
    content name reasoning reasoning_content role task tool_call_id tool_calls tools
    annotations cache_control refusal
""")
_IN_STRUCTURED_OUTPUTS = _names("""
    choice disable_additional_properties disable_any_whitespace grammar json json_object regex
    structural_tag whitespace_pattern
""")
_IN_RESPONSE_FORMAT = {
    "text": _names("type"),
    "json_object": _names("type"),
    "json_schema": _names("type json_schema"),
}
_INSTEAD = {
    "system": "Put the system prompt in a system message.",
    "stop_sequences": "Use stop.",
    "functions": "Use tools.",
    **{f"guided_{kind}": "Use structured_outputs." for kind in ("json", "regex", "choice")},
}


def why_ignored(route: str, body: Mapping[str, Any], allowed: Collection[str] = ()) -> str | None:
    """A sentence on the first key that the engine would ignore, unless it is `allowed`."""
    parts: list[tuple[str, Any, frozenset[str]]] = [("", body, FIELDS[route])]
    if isinstance(messages := body.get("messages"), list):
        parts += [(" in a message", message, _IN_MESSAGE) for message in messages]
    if constraint := body.get("structured_outputs"):
        parts.append((" in structured_outputs", constraint, _IN_STRUCTURED_OUTPUTS))
    shape = body.get("response_format")
    if isinstance(shape, Mapping) and (keys := _IN_RESPONSE_FORMAT.get(str(shape.get("type")))):
        parts.append((f" in a response_format of type {shape['type']}", shape, keys))
    for place, part, known in parts:
        if isinstance(part, Mapping) and not part.keys() <= known:
            for name, value in part.items():
                if not (name in known or name in allowed or value is None):
                    subject = f"vLLM would ignore {name!r:.80}{place or f' on {route}'}."
                    return f"{subject} {_advice(str(name), known)}".strip()
    return None


def _advice(name: str, known: frozenset[str]) -> str:
    limits = [limit for limits in TOKEN_LIMITS.values() for limit in limits]
    if name in limits or name == "max_new_tokens":
        return next((f"Use {limit}." for limit in limits if limit in known), "")
    if name == "response_format" and "text" in known:
        return "Use text.format."
    close = difflib.get_close_matches(name[:80], known, 1, 0.8)
    return _INSTEAD.get(name, f"Did you mean {close[0]}?" if close else "")


def with_raised_limit(route: str, body: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """The body as a retry with `max_tokens=tokens` sends it."""
    names = TOKEN_LIMITS.get(route, ())
    own = {name: body[name] for name in names if body.get(name) is not None}
    limits = own or dict.fromkeys(names[:1], tokens)
    raised = {name: max(tokens, n if isinstance(n, int) else 0) for name, n in limits.items()}
    return {**body, **raised}
