"""The KV cache: blocks in use, and free blocks that still hold a prefix.

It keeps runs of blocks, one for each named stretch of content, since that is many times quicker
than keeping each block. As in vLLM, the least recently used goes first, and from its tail.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from bench.engine.sequence import Sequence


@dataclass(slots=True)
class _Run:
    cached: int = 0
    pinned: int = 0
    holders: dict[Sequence, int] = field(default_factory=dict)


class KVCache:
    def __init__(self, tokens: int, block_size: int, prefix_caching: bool) -> None:
        self.blocks = tokens // block_size
        self.free = self.blocks
        """Blocks that no sequence holds, whether or not a prefix is left in them."""
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._runs: dict[Hashable, _Run] = {}
        self._evictable: OrderedDict[Hashable, _Run] = OrderedDict()
        self._evictable_blocks = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def look_up(self, sequence: Sequence) -> tuple[int, int]:
        """The tokens that would hit, and how many of their blocks are in use already."""
        hit = in_use = 0
        # The last token is always computed, since the next one is sampled from it.
        for name, wanted in self._stretches(sequence, sequence.length - 1):
            run = self._runs.get(name)
            if run is None:
                break
            hit += min(wanted, run.cached)
            in_use += min(wanted, run.pinned)
            if run.cached < wanted:
                break
        return hit * self._block_size, in_use

    def attach(self, sequence: Sequence, tokens: int) -> None:
        """Hold the blocks that `look_up` found."""
        self.free -= self.blocks_for(tokens)
        self.share(sequence, tokens)

    def allocate(self, blocks: int) -> None:
        self.free -= blocks
        while self._evictable_blocks > self.free:
            name, run = next(iter(self._evictable.items()))
            evicted = min(run.cached - run.pinned, self._evictable_blocks - self.free)
            run.cached -= evicted
            self._evictable_blocks -= evicted
            if run.cached == run.pinned:
                del self._evictable[name]
                if not run.cached:
                    del self._runs[name]

    def share(self, sequence: Sequence, tokens: int) -> None:
        """Let others hit the full blocks among the sequence's first `tokens`."""
        for name, blocks in self._stretches(sequence, tokens):
            run = self._runs.get(name)
            if run is None:
                run = self._runs[name] = _Run()
            self.free += blocks - run.holders.get(sequence, 0)
            run.holders[sequence] = blocks
            if blocks > run.pinned:
                self.free -= blocks - run.pinned
                self._evictable_blocks -= min(blocks, run.cached) - run.pinned
                run.pinned = blocks
                if blocks >= run.cached:
                    run.cached = blocks
                    self._evictable.pop(name, None)

    def release(self, sequence: Sequence, tokens: int, evict_first: bool = False) -> None:
        """Free all the blocks of a sequence that has computed `tokens`."""
        self.share(sequence, tokens)
        self.free += self.blocks_for(tokens)
        stretches = list(self._stretches(sequence, tokens))
        for name, blocks in stretches if evict_first else reversed(stretches):
            run = self._runs[name]
            del run.holders[sequence]
            unpinned = run.pinned - max(run.holders.values(), default=0)
            self.free += unpinned - blocks
            if unpinned:
                run.pinned -= unpinned
                self._evictable_blocks += unpinned
                self._evictable[name] = run
                self._evictable.move_to_end(name, last=not evict_first)

    def _stretches(self, sequence: Sequence, tokens: int) -> Iterator[tuple[Hashable, int]]:
        """Each name, and its number of full blocks within the first `tokens`."""
        if not self._prefix_caching:
            return
        start, last = 0, tokens // self._block_size
        for name, end in sequence.content:
            stop = last if end is None else min(last, end // self._block_size)
            if stop > start:
                yield name, stop - start
                start = stop
            if stop == last:
                return
