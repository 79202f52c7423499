"""What requests take of the KV cache in all of its groups, and whose cached blocks go first."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container
from itertools import compress
from math import inf
from typing import Any


class KvCache:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self.size: int = self._manager.block_pool.num_gpu_blocks
        managers = self._manager.coordinator.single_type_managers
        attention = [group for group in managers if type(group).__name__ != "MambaManager"]
        self.recurrent_groups = len(managers) - len(attention)
        self._attention_groups = Counter(
            (group.block_size, getattr(group, "sliding_window", inf)) for group in attention
        )
        self.blocks_for_decode: int = len(managers) * (2 + scheduler.num_spec_tokens)
        """No request takes more in a step in which it decodes."""

    @property
    def free(self) -> float:
        # An encoder keeps no KV, and its pool is one block that is never used.
        return float(self._manager.block_pool.get_num_free_blocks()) if self.size > 1 else inf

    @property
    def freed_soon(self) -> int:
        """With a KV connector, a preempted request's blocks return when its last step has ended."""
        return sum(len(blocks) for _, blocks in getattr(self._scheduler, "deferred_frees", ()))

    def blocks(self, tokens: int, decodes: bool = False) -> float:
        """About what a request of this length holds. A prompt also holds its piece of a step."""
        piece = 0 if decodes else self._scheduler.max_num_scheduled_tokens
        blocks: float = self.recurrent_groups * (2 + self._scheduler.num_spec_tokens)
        for (block_size, window), groups in self._attention_groups.items():
            blocks += groups * -(-min(tokens, window + piece + block_size) // block_size)
        return blocks

    def cached_tokens(self, request: Any) -> int:
        """What a waiting request would find in the prefix cache."""
        params = request.sampling_params or request.pooling_params
        if getattr(params, "skip_reading_prefix_cache", False) or not self._manager.enable_caching:
            return 0
        # The manager's own lookup would count in the prefix cache's metrics.
        lookup = self._manager.coordinator.find_longest_cache_hit
        return int(lookup(request.block_hashes, request.num_tokens - 1)[1])


class BatchFirstEviction:
    """Reuse the cached blocks of batch work before those of chat.

    vLLM evicts whichever free block was used longest ago, so a batch would soon push out the
    conversations of people who are about to reply. This works on the queue of free blocks, through
    which every block returns, also one that has left a sliding window.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._chat: set[int] = set()
        """The blocks that chat has used since they were last free."""
        self._chat_hashes: dict[int, Any] = {}
        """The hash that each block had when chat last let go of it. A reused block has another."""
        self.batch: OrderedDict[int, Any] = OrderedDict()
        """The other blocks that have been freed, in the order of their eviction."""
        self.enabled = False
        """Until there has been batch work, vLLM's order is kept."""

    def scheduled(self, output: Any, chats: Container[str]) -> None:
        for new in output.scheduled_new_reqs:
            if new.req_id in chats:
                self._chat.update(*new.block_ids)
        cached = output.scheduled_cached_reqs
        grown = cached.new_block_ids
        for request_id, groups in zip(
            compress(cached.req_ids, grown), filter(None, grown), strict=True
        ):
            if request_id in chats:
                self._chat.update(*groups)

    def freed(self, blocks: list[Any]) -> None:
        for block in blocks:
            number = block.block_id
            self.batch.pop(number, None)
            if number in self._chat:
                self._chat.remove(number)
                self._chat_hashes[number] = block.block_hash
            elif self.enabled and self._chat_hashes.get(number, 0) != block.block_hash:
                self.batch[number] = block

    def take(self, count: int, pop: Callable[[int], list[Any]], taken: list[Any]) -> None:
        """Move up to `count` blocks from the free queue to `taken`. `pop` takes from its head."""
        queue, batch = self._queue, self.batch
        while batch and len(taken) < count:
            if queue.fake_free_list_head.next_free_block.block_hash is None:
                # It caches nothing, so it goes first in any case.
                taken += pop(1)
                batch.pop(taken[-1].block_id, None)
                continue
            block = batch.popitem(last=False)[1]
            # A prefix hit may have taken it out of the queue since.
            if block.next_free_block is not None:
                queue.remove(block)
                taken.append(block)
