"""Shorthand for tests of the contract and of access, over a `TestClient` or a real connection."""

import json

from app.access.caller import LOCAL_CALLER
from app.fleet import controls

CONTRACT = "/slackwater/v1/contract"
KEYS = "/slackwater/v1/keys"


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def refused(reply, status, code):
    """The refusal's message."""
    assert (reply.status_code, reply.json().get("error", {}).get("code")) == (status, code), (
        reply.text
    )
    return reply.json()["error"]["message"]


def remove_backend(db, name):
    with db.write() as session:
        controls.remove(session, LOCAL_CALLER, name)


def chat_line(number, content="Hello", **body):
    messages = [{"role": "user", "content": content}]
    body = {"model": "test-model", "messages": messages, **body}
    return {
        "custom_id": f"r{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }


class As:
    """The API as the holder of one key sees it."""

    def __init__(self, http, secret=None):
        self.http = http
        self.secret = secret
        self.headers = {"Authorization": f"Bearer {secret}"} if secret else {}

    def request(self, method, path, **options):
        return self.http.request(method, path, headers=self.headers, **options)

    def get(self, path, **params):
        return self.request("GET", path, params=params)

    def post(self, path, **body):
        return self.request("POST", path, json=body)

    def new_key(self, name, **settings):
        return As(self.http, ok(self.post(KEYS, name=name, **settings))["secret"])

    def apply(self, text, **options):
        options.setdefault("base_version", ok(self.get(CONTRACT))["version"])
        return self.post(f"{CONTRACT}/apply", text=text, **options)

    def upload(self, content):
        if not isinstance(content, bytes):
            content = "".join(json.dumps(line) + "\n" for line in content).encode()
        files = {"file": ("requests.jsonl", content)}
        return self.request("POST", "/v1/files", files=files, data={"purpose": "batch"})

    def create(self, file_id, queue_class=None):
        return self.post(
            "/v1/batches",
            input_file_id=file_id,
            endpoint="/v1/chat/completions",
            completion_window="24h",
            metadata={"queue_class": queue_class} if queue_class else None,
        )

    def submit(self, content, queue_class=None):
        return self.create(ok(self.upload(content))["id"], queue_class)

    def submit_tokens(self, tokens, queue_class=None):
        """A batch of this estimated size, for tests in which no worker reads it."""
        return self.submit(b"word" * tokens, queue_class)

    def batch(self, batch_id):
        return ok(self.get(f"/v1/batches/{batch_id}"))

    def cancel(self, batch_id):
        return ok(self.post(f"/v1/batches/{batch_id}/cancel"))
