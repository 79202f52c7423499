"""What a batch would make of a file, found without any inference."""
