"""From what a user has to the lines of a batch."""
