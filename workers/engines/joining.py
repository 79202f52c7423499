"""This has moved."""

from workers.engines.vllm.call import call_for

__all__ = ["call_for"]
