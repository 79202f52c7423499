"""Large files, sent in parts."""
