"""Reuse the cached blocks of batch work before those of chat.

vLLM evicts whichever free block was used longest ago, so a batch would soon push out the
conversations of people who are about to reply.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


class BatchFirstEviction:
    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self.batch: OrderedDict[int, Any] = OrderedDict()
        """Blocks that only batch work has used, in the order of their eviction."""
        self._chat: dict[int, Any] = {}
        """The hash that each block had when chat last used it. A reused block has another."""

    def freeing(self, request: Any, is_batch: bool) -> None:
        for group in self._manager.coordinator.get_blocks(request.request_id):
            if not is_batch:
                self._chat.update({block.block_id: block.block_hash for block in group})
                continue
            # The tail goes first, since the rest of a prompt is of no use without its start.
            for block in reversed(group):
                if not block.is_null:
                    self.batch[block.block_id] = block
                    self.batch.move_to_end(block.block_id)

    def take(self, count: int, pop: Callable[[int], list[Any]], taken: list[Any]) -> None:
        """Move up to `count` blocks from the free queue to `taken`. `pop` takes from its head."""
        queue = self._pool.free_block_queue
        while self.batch and len(taken) < count:
            if queue.fake_free_list_head.next_free_block.block_hash is None:
                # It caches nothing, so it goes first in any case.
                taken += pop(1)
                self.batch.pop(taken[-1].block_id, None)
                continue
            number, block = self.batch.popitem(last=False)
            if (
                not block.ref_cnt
                and self._chat.get(number, 0) != block.block_hash
                and self._pool.blocks[number] is block
            ):
                queue.remove(block)
                taken.append(block)
