"""What a proxy in front of an engine does wrong."""

from aiohttp import web

from tests.support.engine import error

MARKUP = "<meta>"
BLOCKED = 403, "The firewall has blocked this request."
OUTAGE = "The proxy is out of order."
STATUSES = (400, 403, 404, 429, 500, 502, 503, 504)

_CUT = {"index": 0, "text": "Cu", "message": {"content": "Cu"}, "finish_reason": None}
FALSE_SUCCESSES = {
    "an empty object": lambda: web.json_response({}),
    "a notice": lambda: web.json_response({"message": "maintenance"}),
    "a page": lambda: web.Response(text="<h1>Sign in</h1>", content_type="text/html"),
    "half an answer": lambda: web.json_response({"choices": [_CUT]}),
}


def firewall(seen):
    """It is always on, and takes markup for an attack."""
    return error(*BLOCKED) if MARKUP.encode() in seen.raw else None


def outage(status):
    return lambda: error(status, OUTAGE)
