"""Measure what batch work costs chat, by stopping it in random control windows."""
