"""Send the rows of a table to /v1/embeddings many to a request.

Each row stays a piece of work of its own, as it is a sequence of its own inside vLLM. Those that
the governor starts at one moment share a request, so it holds no more than the bound allows.
"""

import asyncio
from itertools import accumulate, pairwise

from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer, token_counts
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import REQUEST_ID, Client, new_request_id
from workers.engines.vllm.failures import Failure, FailureKind
from workers.engines.vllm.shaping import Body

EMBEDDINGS = "/v1/embeddings"
# More would save little, and the API server that chat goes through tokenizes them at one go.
_MOST_ROWS = 64

_Pack = dict[Call, asyncio.Future[Answer]]


class Packer:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._filling: dict[bytes, _Pack] = {}
        self._sending: set[asyncio.Task[None]] = set()

    @staticmethod
    def takes(call: Call) -> bool:
        return call.path == EMBEDDINGS and isinstance(call.body.get("input"), str)

    async def run(self, batch_id: str, call: Call, priority: int | None) -> Answer:
        """Like `call.run`. The shared request is closed once all of its rows have been."""
        key = dump_line([batch_id, priority, call.body | {"input": None}])
        if len(pack := self._filling.get(key, {})) in (0, _MOST_ROWS):
            pack = self._filling[key] = {}
            # It first runs after the tasks of the other rows that were started with this one.
            self._sending.add(task := asyncio.create_task(self._send_filled(key, pack, priority)))
            task.add_done_callback(self._sending.discard)
        pack[call] = asyncio.get_running_loop().create_future()
        return await pack[call]

    async def _send_filled(self, key: bytes, pack: _Pack, priority: int | None) -> None:
        self._filling.pop(key, None)
        sending = asyncio.create_task(self._send(list(pack), pack, priority))
        await asyncio.wait(pack.values())
        sending.cancel()

    async def _send(self, calls: list[Call], pack: _Pack, priority: int | None) -> None:
        try:
            for call, answer in zip(calls, await self._answers(calls, priority), strict=True):
                if not pack[call].done():
                    pack[call].set_result(answer)
        except Exception as error:
            if len(calls) > 1 and isinstance(error, Failure) and error.kind is FailureKind.REJECTED:
                # One bad text has the whole request refused. Halving finds it in a few more.
                halves = calls[: len(calls) // 2], calls[len(calls) // 2 :]
                await asyncio.gather(*(self._send(half, pack, priority) for half in halves))
            for call in calls:
                if not pack[call].done():
                    pack[call].set_exception(error)

    async def _answers(self, calls: list[Call], priority: int | None) -> list[Answer]:
        if len(calls) == 1:
            return [await calls[0].run(priority)]
        request_id = new_request_id()
        for call in calls:
            call.request_id = request_id
        body = calls[0].body | {"input": [call.body["input"] for call in calls]}
        reply = await self._client.answer(EMBEDDINGS, body, priority, {REQUEST_ID: request_id})
        size, notes = reply.size // len(calls), {"packed": len(calls)}
        return [Answer(200, part, request_id, size, notes) for part in _split(reply.body, calls)]


def _split(reply: Body, calls: list[Call]) -> list[Body]:
    """The server counts tokens only for the whole request, so rows share them by their lengths."""
    by_index = {item.get("index"): item for item in reply["data"]}
    if len(reply["data"]) != len(calls) or by_index.keys() != set(range(len(calls))):
        raise Failure(
            FailureKind.FAULT, "The backend did not answer with one vector for each text."
        )
    ends = list(accumulate((call.work.prompt_tokens for call in calls), initial=0))
    total = token_counts(reply)[0]
    shares = [b - a for a, b in pairwise(round(total * end / ends[-1]) for end in ends)]
    usages = ({"prompt_tokens": tokens, "total_tokens": tokens} for tokens in shares)
    return [
        reply | {"data": [by_index[index] | {"index": 0}], "usage": usage}
        for index, usage in enumerate(usages)
    ]
