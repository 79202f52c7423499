"""The processes of `serve` and `worker`, and their supervisor."""
