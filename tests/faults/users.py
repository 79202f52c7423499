"""Careful users of the API: they repeat what fails, read results early, and delete their files."""

import json
import threading
import time
from itertools import count
from random import Random

import httpx2

from slackwater import SlackwaterError, submit_table
from tests.faults.aiming import PATIENCE, Stuck
from tests.faults.jobs import bulk_job, ordinary_job, quick_job, table_job
from tests.support.stack import ENDED, jsonl

_AT_ONCE = 6
_TABLES_AT_ONCE = 3
_QUICK_AT_ONCE = 4
_PAUSE_SECONDS = 0.7
# Polls were nearly half of a run's CPU time. Only bulk batches, which faults wait for, are hurried.
_POLL_SECONDS = 2.0


class GaveUp(Exception):
    """The run is over."""


class Users:
    def __init__(self, urls, seed, complain):
        self.jobs = []
        self.cancels = {}
        self.answers_due = lambda: 0
        """Large batches for the quick engine are submitted while there are fewer than this."""
        self._urls, self._seed, self._complain = urls, seed, complain
        self._http = httpx2.Client(timeout=45, trust_env=False)
        self._numbers, self._calls = count(1), count()
        self._threads = []
        self._enough, self._over = threading.Event(), threading.Event()

    def __enter__(self):
        for _ in range(_AT_ONCE):
            self._begin(self._keep_submitting, ordinary_job)
        for _ in range(_TABLES_AT_ONCE):
            self._begin(self._keep_submitting, table_job)
        for _ in range(_QUICK_AT_ONCE):
            self._begin(self._keep_up_answers)
        return self

    def __exit__(self, *_):
        self._enough.set()
        self._over.set()
        for thread in self._threads:
            thread.join(5)
        self._http.close()

    def stop_submitting(self):
        self._enough.set()

    @property
    def done(self):
        return not any(thread.is_alive() for thread in self._threads)

    def unfinished(self):
        """Each batch that has not been collected, and how it stands."""
        batches = {job.name: job.batch for job in self.jobs if not job.collected}
        return {
            name: batch
            and (batch["status"], batch["request_counts"], batch["slackwater"]["waiting"])
            for name, batch in batches.items()
        }

    @property
    def bulk_waiting(self):
        """How many bulk batches the service has yet to accept."""
        return sum(job.is_bulk and job.batch is None for job in self.jobs)

    def submit_bulk(self, status):
        self._begin(self._see_through, self._new_job(bulk_job, status))

    def cancel(self, batch_id):
        """Returns the reply, which is a 409 if it came too late."""
        self.cancels.setdefault(batch_id, False)
        reply = self.call("POST", f"/v1/batches/{batch_id}/cancel", also=409)
        self.cancels[batch_id] |= reply.is_success
        return reply

    def listed(self, what):
        """The ids of all `batches` or `files`."""
        ids, page = [], {"has_more": True}
        while page["has_more"]:
            after = {"after": ids[-1]} if ids else {}
            page = self.call("GET", f"/v1/{what}", params={"limit": 100, **after}).json()
            ids += [entry["id"] for entry in page["data"]]
        return ids

    def call(self, method, path, also=None, **request):
        """Try each API in turn, until one answers with a success or with the status `also`."""
        deadline = time.monotonic() + 2 * PATIENCE
        while time.monotonic() < deadline:
            url = self._urls[next(self._calls) % len(self._urls)]
            try:
                reply = self._http.request(method, url + path, **request)
            except httpx2.TransportError:
                self._pause()
                continue
            if reply.is_success or reply.status_code == also:
                return reply
            if reply.status_code != 503 and '"conflict"' not in reply.text:
                self._complain(f"{method} {path} got {reply.status_code}: {reply.text}")
                if reply.is_client_error:
                    raise GaveUp
            self._pause()
        raise Stuck(f"waited {2 * PATIENCE} s for {method} {path} to work")

    def _pause(self, seconds=_PAUSE_SECONDS):
        if self._over.wait(seconds):
            raise GaveUp

    def _begin(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except GaveUp:
                pass
            except Exception as error:
                if not self._over.is_set():
                    self._complain(f"A user met {error!r}")

        self._threads.append(thread := threading.Thread(target=guarded, daemon=True))
        thread.start()

    def _new_job(self, make, *arguments):
        number = next(self._numbers)
        self.jobs.append(job := make(number, Random(f"{self._seed} job {number}"), *arguments))
        return job

    def _keep_submitting(self, make):
        while not self._enough.is_set():
            self._see_through(self._new_job(make))

    def _keep_up_answers(self):
        while not self._enough.wait(_POLL_SECONDS):
            coming = (
                job.output if job.collected else job.bodies for job in self.jobs if not job.is_bulk
            )
            if sum(map(len, coming)) < self.answers_due():
                self._see_through(self._new_job(quick_job))

    def _see_through(self, job):
        handle = self._submit_table(job) if job.table else self._submit(job)
        while job.batch["status"] not in ENDED:
            self._pause(_PAUSE_SECONDS if job.is_bulk else _POLL_SECONDS)
            self._poll(job)
        for lines, kind in ((job.output, "output"), (job.errors, "error")):
            if file_id := job.batch[f"{kind}_file_id"]:
                content = self.call("GET", f"/v1/files/{file_id}/content").content
                lines += job.with_own_ids(map(json.loads, content.splitlines()))
        if job.table and job.output:
            job.joined = handle.to_table()
        job.collected = True
        for kind in ("input", "output", "error"):
            if file_id := job.batch[f"{kind}_file_id"]:
                self.call("DELETE", f"/v1/files/{file_id}", also=404)

    def _submit(self, job):
        once = {"Idempotency-Key": job.name}
        form = {"files": {"file": jsonl(job.lines())}, "data": {"purpose": "batch"}}
        wanted = {
            "input_file_id": self.call("POST", "/v1/files", headers=once, **form).json()["id"],
            "endpoint": job.endpoint,
            "completion_window": job.window,
            "metadata": {"queue_class": job.queue_class},
        }
        job.batch = self.call("POST", "/v1/batches", headers=once, json=wanted).json()

    def _submit_table(self, job):
        """The SDK repeats what fails by itself, once the service has answered it."""
        options = {"name": job.name, "endpoint": job.endpoint, "queue_class": job.queue_class}
        options |= job.table_options()
        while True:
            url = self._urls[next(self._calls) % len(self._urls)]
            try:
                handle = submit_table(job.table, "{text}", base_url=url, **options)
            except SlackwaterError as error:
                if error.status_code not in (None, 503):
                    raise
                self._pause()
            else:
                job.batch = self.call("GET", f"/v1/batches/{handle.id}").json()
                return handle

    def _poll(self, job):
        batch_id = job.batch["id"]
        job.batch = self.call("GET", f"/v1/batches/{batch_id}").json()
        job.polls.append(job.batch["request_counts"])
        if job.batch["status"] != "in_progress":
            return
        if (job.batch["slackwater"]["waiting"] or {}).get("code") == "crash_hold":
            # Its requests were open at two crashes, and the operator knows who caused those.
            self.call("POST", f"/slackwater/v1/suspects/{batch_id}/release")
        if job.cancel_once_started:
            self.cancel(batch_id)
        elif job.batch["request_counts"]["completed"] > len(job.feed) + 5:
            wanted = {"order": "finished", "cursor": len(job.feed)}
            page = self.call("GET", f"/slackwater/v1/batches/{batch_id}/results", params=wanted)
            job.feed += job.with_own_ids(page.json()["data"])
