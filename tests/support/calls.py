"""Requests and replies, in short."""

MODEL = "test-model"


def chat(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "temperature": 0, **fields}


def comparable(reply):
    """Everything but what differs between any two replies."""
    return {name: value for name, value in reply.items() if name not in ("id", "created")}


def text_of(reply):
    choice = reply["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]
