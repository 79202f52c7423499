"""When each batch will end, and which must go first to meet its deadline."""
