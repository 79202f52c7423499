"""This has moved."""

from workers.engines.vllm.control import send_settings

__all__ = ["send_settings"]
