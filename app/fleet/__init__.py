"""Adding, holding and removing backends, which also moves their work."""
