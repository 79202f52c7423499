"""The way back to whoever waits for a flex request. A batch's line has the ledger instead."""

from dataclasses import dataclass, field

from app.flex.links import Link
from app.flex.messages import Answered, Events, GivenBack
from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer, Outcome, token_counts
from workers.engines.vllm.call import Call, StreamedCall


@dataclass(eq=False, slots=True)
class FlexCaller:
    link: Link
    ticket: int
    stream: bool
    include_usage: bool
    headers: dict[str, str]
    _offset: int = field(default=0, init=False)

    def restart(self) -> None:
        self._offset = 0

    def add(self, events: bytes) -> None:
        self.link.send(Events(ticket=self.ticket, offset=self._offset, payload=events))
        self._offset += len(events)

    def finish(self, outcome: Outcome, call: Call | None, run_s: float) -> None:
        if not isinstance(outcome, Answer):
            error = {"message": outcome.message, "type": "server_error", "code": outcome.code}
            outcome = Answer(504, {"error": error | {"param": None}}, "")
        status, (prompt, output, _, _) = outcome.status_code, token_counts(outcome.body)
        rest = call.rest if isinstance(call, StreamedCall) and status == 200 else None
        answered = Answered(
            ticket=self.ticket,
            offset=self._offset,
            payload=dump_line(outcome.body) if rest is None else rest,
            status=status,
            input_tokens=prompt,
            output_tokens=output,
            run_seconds=run_s,
        )
        self.link.send(answered)

    def give_back(self, attempts: int, delay_s: float, suspect: bool) -> None:
        self.link.send(
            GivenBack(ticket=self.ticket, attempts=attempts, delay_seconds=delay_s, suspect=suspect)
        )
