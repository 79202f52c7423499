"""The dispatcher sends batch requests to one backend, as fast as that backend's governor allows.

Start with `loop`, which claims, orders, sends and settles. `dispatcher` takes the backend's lease
and builds the stages that the loop calls. They share one asyncio loop, which never waits for SQL
or storage.

A `ClaimedRequest` has one writer for each field. Its `BatchQueue` owns where it is, `Backlog` what
it was charged, `Preparer` its call, `OpenRequests` its time open, and `Retries` its free retries.
All times come from one `Clock`. Names that end in `_at` are its readings, and `_s` means seconds.
"""
