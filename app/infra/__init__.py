"""The database, the file store, the broker and the log."""
