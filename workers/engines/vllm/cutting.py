"""Choose where a paused answer is continued from.

A cut is safe where the text so far is known exactly, and nothing reaches across it:

- Continued from inside a character, vLLM returns the whole prompt as part of the answer.
- A stop string that began before the cut would go unnoticed.
- The stream's text lags its ids, by a partial character or by what may become a stop string.
- A parser may hold text back, or take some out, anywhere in the stream.
- /detokenize does not lag, but spells out special tokens, which an answer leaves out.

So neither the stream nor /detokenize is believed alone. A cut is made only where they agree on
all that comes before it.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from workers.engines.vllm.assembly import Leg

Detokenize = Callable[[list[int]], Awaitable[str]]

# Decoded in front of the output, because many tokenizers drop the first space of a text.
_CONTEXT_TOKENS = 8
_PARTIAL_CHARACTER = "\ufffd"


@dataclass(frozen=True, slots=True)
class Cut:
    tokens: int = 0
    text: str = ""


async def find_cut(leg: Leg, stops: Sequence[str], detokenize: Detokenize) -> Cut:
    """A late safe cut in the leg. Its start, which keeps nothing, is always one."""
    # A leg can be closed between its last token and its usage. That token is made again.
    chunks = len(leg.texts) - (leg.ending is not None)
    if not (leg.prompt_ids and chunks > 0 and leg.ends[chunks - 1]):
        return Cut()
    streamed = "".join(leg.texts[:chunks])
    decoder = _Decoder(leg, detokenize)
    for count in _stepping_back(leg.ends[chunks - 1]):
        text = await decoder.text_of(count)
        if (
            text
            and streamed.startswith(text)
            and not text.endswith(_PARTIAL_CHARACTER)
            and not any(_may_be_starting(stop, text) for stop in stops)
        ):
            return Cut(count, text)
    return Cut()


async def is_own_text(leg: Leg, detokenize: Detokenize) -> bool:
    """Whether all of the leg's text comes from its own tokens, and none from its prompt."""
    # Special tokens and a stop string are in the ids alone, so characters may be skipped.
    characters = iter(await _Decoder(leg, detokenize).text_of(len(leg.ids)) or "")
    return all(character in characters for text in leg.texts for character in text)


class _Decoder:
    def __init__(self, leg: Leg, detokenize: Detokenize) -> None:
        self._leg, self._detokenize = leg, detokenize
        self._before: str | None = None

    async def text_of(self, count: int) -> str | None:
        """What the first `count` ids add to the prompt. None if they change how it reads."""
        context = self._leg.prompt_ids[-_CONTEXT_TOKENS:]
        if self._before is None:
            self._before = await self._detokenize(context)
        decoded = await self._detokenize(context + self._leg.ids[:count])
        return decoded[len(self._before) :] if decoded.startswith(self._before) else None


def _may_be_starting(stop: str, text: str) -> bool:
    return any(text.endswith(stop[:length]) for length in range(1, min(len(stop), len(text)) + 1))


def _stepping_back(count: int) -> Iterator[int]:
    """From `count` towards 1: singly at first, then in strides, since each try is a request."""
    back = 0
    while back < count:
        yield count - back
        back += 1 + back // 6
