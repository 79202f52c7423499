"""Submitting a batch, following it, and taking its results."""
