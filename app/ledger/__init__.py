"""The record of every request: its state, who has claimed it, and its result."""
