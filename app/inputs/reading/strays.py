"""Settings that a line has beside its body, where they do nothing."""

from typing import Any

# Any other field there is the user's own note, such as a row's label.
_SETTINGS = frozenset(
    """
    best_of chat_template_kwargs dimensions echo encoding_format extra_body frequency_penalty
    guided_choice guided_grammar guided_json guided_regex ignore_eos instructions logit_bias
    logprobs max_completion_tokens max_output_tokens max_tokens min_p min_tokens n
    parallel_tool_calls presence_penalty reasoning_effort repetition_penalty response_format seed
    stop structured_outputs temperature tool_choice tools top_k top_logprobs top_n top_p
    truncate_prompt_tokens
    """.split()  # noqa: SIM905
)


def stray_settings(row: dict[str, Any], body: dict[str, Any]) -> tuple[str, ...]:
    if _SETTINGS.isdisjoint(row):
        return ()
    named = (name for name in row if name in _SETTINGS and row[name] is not None)
    return tuple(name for name in named if row[name] != body.get(name))


class StraySettings:
    """Gathers those of a whole file into one warning."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._first_line = self._requests = 0

    def add(self, line: int, names: tuple[str, ...]) -> None:
        if names:
            self._names |= dict.fromkeys(names)
            self._first_line = self._first_line or line
            self._requests += 1

    @property
    def warning(self) -> str | None:
        if not self._names:
            return None
        others = f" and {self._requests - 1:,} more" if self._requests > 1 else ""
        return (
            f'Settings outside "body" are ignored: {", ".join(self._names)}, on line '
            f'{self._first_line}{others}. Move them into "body".'
        )
