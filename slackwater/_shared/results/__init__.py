"""What the service says of a batch and of its answers, and whether an answer is valid."""
