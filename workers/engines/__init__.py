"""A client for each kind of engine."""
