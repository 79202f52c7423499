"""Pace an engine from outside. Nothing here does I/O or reads a clock.

`limiter` gives the limit, from what `chat` has seen of chat and `costs` has learned of the engine.
`governor` starts and closes requests to meet it, and leaves the `reserves` free.
"""
