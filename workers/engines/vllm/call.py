"""One line of a batch at one backend. Its answer is one reply to the request as it was written."""

from app.ledger.outcomes import Answer
from workers.engines.vllm import control, shaping
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure
from workers.governor.work import Work


class Call:
    """To close it, cancel `run`. The next `run` starts anew."""

    def __init__(self, client: Client, path: str, body: Body, context: int | None = None) -> None:
        self._client, self.path, self.body = client, path, shaping.outgoing(body)
        size = shaping.measure(path, self.body)
        self.longest_prompt = max(size.prompts)
        prompt_tokens = sum(min(one, context or one) for one in size.prompts)
        self.work = Work(prompt_tokens, size.max_tokens, size.sequences)
        self.request_id = ""
        """That of the latest attempt."""

    async def count_prompt(self) -> None:
        """Replace the estimate of `longest_prompt` with vLLM's own count, where it has one."""
        if request := shaping.tokenizer_request(self.path, self.body):
            try:
                self.longest_prompt = await self._client.count_tokens(request)
            except Failure:
                # The request itself will meet the same trouble, and it is dealt with there.
                return

    async def run(self, priority: int | None) -> Answer:
        self.request_id = new_request_id()
        return await self._client.answer(self.path, self.body, priority, self.request_id)

    async def send_control(self, priority: int | None) -> None:
        await control.send_control(self._client, self.path, self.body["model"], priority)
