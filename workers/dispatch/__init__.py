"""The dispatcher sends batch requests to one backend, as fast as that backend's governor allows.

A request is claimed from the ledger (`claiming`), ordered (`backlog`), checked and tokenized
(`preparation`), offered to the governor (`sender`), run (`open_requests`) and saved (`outbox`).
A flex request comes from its caller's process instead (`flex`), and returns there (`callers`).
After a failure, `attribution` finds whose fault it was, and `retries` decides what follows.
`monitor` follows the backend's health, and `ledger_sync` makes the ledger's calls one at a time.
`dispatcher` connects the parts on one asyncio loop, which never waits for SQL or storage.

A `ClaimedRequest` has one writer for each field. Its `BatchQueue` owns where it is, `Backlog` what
it was charged, `Preparer` its call, `OpenRequests` its time open, and `Retries` its free retries.
All times come from one `Clock`. Names that end in `_at` are its readings, and `_s` means seconds.
"""
