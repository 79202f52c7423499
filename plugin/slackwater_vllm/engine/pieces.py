"""Where a batch prompt may be cut."""

from typing import Any

# Under this flag, vLLM asks this method how many tokens each request gets. It is meant for
# recurrent state, and is the only place where one request's piece can be set exactly.
CUT_FLAG, CUT_METHOD = "need_mamba_block_aligned_split", "_mamba_block_aligned_split"


def reads_images_whole(config: Any) -> bool:
    """Whether the tokens of an image may attend to later ones."""
    return bool(
        config.scheduler_config.disable_chunked_mm_input
        or (config.scheduler_config.is_multimodal_model and config.model_config.is_mm_prefix_lm)
    )


class Pieces:
    def __init__(self, scheduler: Any, config: Any, recurrent: bool) -> None:
        self._scheduler = scheduler
        self._align = getattr(scheduler, CUT_METHOD) if getattr(scheduler, CUT_FLAG) else None
        self._block_size: int = config.cache_config.block_size
        self._chunks = config.scheduler_config.enable_chunked_prefill
        self._whole_images = reads_images_whole(config)
        self._on_cpu = config.device_config.device_type == "cpu"
        self._longest: int = (
            config.scheduler_config.long_prefill_token_threshold
            or scheduler.max_num_scheduled_tokens
        )
        # A model runner takes a piece for a decode if it is as short as one, and then starts from
        # whatever state the block's last owner left.
        drafts: int = scheduler.num_spec_tokens
        self._least = min(2 + drafts, self._longest // 2) if recurrent or drafts else 1

    def stock(self, request: Any, tokens: int, *hits: int) -> int:
        """The piece that vLLM would make of so many tokens."""
        return self._align(request, tokens, *hits) if self._align else tokens

    def cut(self, request: Any, wanted: int, most: int, *hits: int) -> int:
        """The safe piece that is nearest to `wanted` tokens, or 0 if none is within `most`.

        `hits` are vLLM's arguments for a request that starts: first its local and external hits.
        """
        start: int = request.num_computed_tokens + sum(hits[:2])
        if request.num_tokens - start <= 1:
            # vLLM pads a last token with drafts, and will not take it without them.
            return self.stock(request, most, *hits)
        tokens = self._end(request, start, min(wanted, most), most) - start
        if not 0 < tokens <= most:
            return 0
        if not self._align:
            return tokens
        # A release that can stop inside a block does so only if its budget is less than one.
        scheduler, budget = self._scheduler, self._scheduler.max_num_scheduled_tokens
        scheduler.max_num_scheduled_tokens = tokens
        try:
            piece = self.stock(request, tokens, *hits)
        finally:
            scheduler.max_num_scheduled_tokens = budget
        return piece or self.stock(request, min(most, max(tokens, self._block_size)), *hits)

    def _end(self, request: Any, start: int, wanted: int, most: int) -> int:
        total: int = request.num_tokens
        if not self._chunks or (self._is_seeded_on_cpu(request) and total - start <= self._longest):
            return total
        end = start + max(wanted, self._least)
        if end > total - self._least:
            splits = total - start > most and total - start >= 2 * self._least
            end = total - self._least if splits else total
        for image in request.mm_features if self._whole_images else ():
            first: int = image.mm_position.offset
            after: int = first + image.mm_position.length
            if first < end < after:
                return first if first > start else after
        return end

    def _is_seeded_on_cpu(self, request: Any) -> bool:
        """On a CPU, vLLM dies if it cuts the prompt of a request that samples with a seed."""
        params = request.sampling_params
        return bool(self._on_cpu and params and params.sampling_type.name == "RANDOM_SEED")
