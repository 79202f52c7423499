"""Batch input files built in memory, and the reader run over them."""

import io
import json
import tarfile
import zipfile

from app.inputs.reading import read_requests
from app.inputs.reading.envelope import RequestLine
from slackwater._shared.reading.problems import InputProblem

CHAT = "/v1/chat/completions"


def row(custom_id, text="Name a tide.", **body):
    body = {"model": "test-model", "messages": [{"role": "user", "content": text}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def jsonl(*rows):
    """Rows on a line each. Bytes go in as they are."""
    lines = (
        r if isinstance(r, bytes) else json.dumps(r, ensure_ascii=False).encode() for r in rows
    )
    return b"".join(line + b"\n" for line in lines)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


class Trickle(io.BytesIO):
    """A stream that gives a few bytes at a time, so that chunks end anywhere."""

    def __init__(self, content, step):
        super().__init__(content)
        self.step = step

    def read(self, size):
        return super().read(min(size, self.step))


def read(content, step=1 << 30, **options):
    """The requests and the problems of a file."""
    items = list(read_requests(Trickle(content, step), **{"endpoint": CHAT} | options))
    problems = [item for item in items if isinstance(item, InputProblem)]
    requests = [item for item in items if isinstance(item, RequestLine)]
    return requests, sorted(problems, key=lambda problem: problem.line or 0)
