"""Creating a batch, changing its course, and showing it to its owner."""
