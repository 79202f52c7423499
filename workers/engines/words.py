"""Prompts of a known length that no prefix cache has seen."""

import random

# Each is a single token in the usual vocabularies.
_TEXT = (
    "the of and to in is it you that was for on are with as his they be at one have this from or "
    "had by word but what some we can out other were all there when up use your how said an each"
)
WORDS = _TEXT.split()


def random_words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))
