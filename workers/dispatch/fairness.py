"""Start-time fair queueing, which gives tenants or batches equal numbers of tokens."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field


@dataclass(slots=True)
class FairQueue:
    """The member with the lowest tag is served next. A member earns nothing while it is absent."""

    _virtual_time: float = 0.0
    _tags: dict[Hashable, float] = field(default_factory=dict)
    _credit: dict[Hashable, float] = field(default_factory=dict)

    def tag(self, member: Hashable) -> float:
        return max(self._virtual_time, self._tags.get(member, 0.0))

    def charge(self, member: Hashable, tokens: float) -> float:
        """Return how far virtual time has moved, which is what each member could have had."""
        before, credit = self._virtual_time, self._credit.get(member, 0.0)
        # Credit never covers the whole charge, so the tag always rises and others get served.
        spent = min(credit, tokens * 0.99)
        self._credit[member] = credit - spent
        self._virtual_time = self.tag(member)
        self._tags[member] = self._virtual_time + tokens - spent
        return self._virtual_time - before

    def correct(self, member: Hashable, extra_tokens: float) -> None:
        if extra_tokens > 0:
            self._tags[member] = self.tag(member) + extra_tokens
        else:
            # A refund becomes credit, because a tag that fell behind virtual time would lose it.
            self._credit[member] = self._credit.get(member, 0.0) - extra_tokens

    def forget_all_but(self, members: Collection[Hashable]) -> None:
        """A tag that is ahead of virtual time stays, or a member could clear a debt by leaving."""
        self._tags = {m: t for m, t in self._tags.items() if m in members or t > self._virtual_time}
        self._credit = {m: credit for m, credit in self._credit.items() if m in members}
