"""What is known about the servers that batches run on."""
