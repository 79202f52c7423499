"""How much of each prompt the engine's prefix cache probably holds. The engine does not say."""

from workers.governor.signals import EngineSample
from workers.governor.window import Window
from workers.governor.work import Work

_DEFAULT_BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self) -> None:
        self._sample = EngineSample(running=0, waiting=0)
        self._stored_tokens = 0.0
        """All that the engine has put in its KV cache, which is what evicts older prefixes."""

    @property
    def block_tokens(self) -> int:
        return self._sample.block_size or _DEFAULT_BLOCK_TOKENS

    def whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self.block_tokens

    def observe(self, window: Window) -> None:
        self._sample = window.after
        self._stored_tokens += window.prefilled + window.generated

    def computed(self, work: Work, tokens: int) -> None:
        """The engine has computed so much of `work`, and keeps it until the room is needed."""
        sample = self._sample
        if sample.prefix_caching:
            work.cached = self.whole_blocks(tokens)
            work.cached_until = self._stored_tokens + sample.cache_tokens * (1 - sample.kv_usage)

    def tokens(self, work: Work) -> int:
        if not self._sample.prefix_caching:
            return 0
        own = work.cached if self._stored_tokens <= work.cached_until else 0
        return min(max(own, self.whole_blocks(work.shared_tokens)), work.length - 1)

    def missing(self, work: Work) -> int:
        """The tokens that slices could still put in the cache. The last one is always computed."""
        return max(0, self.whole_blocks(work.length - 1) - self.tokens(work))
