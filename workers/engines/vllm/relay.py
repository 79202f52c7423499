"""This has moved."""

from workers.engines.vllm.call import StreamedCall

__all__ = ["StreamedCall"]
