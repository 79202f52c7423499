"""What urgent work has borrowed from the shares of others, and how that is paid back."""

from collections.abc import Collection
from dataclasses import dataclass, field

from app.forecast.shares import Account

# A debtor is charged this many times its tokens. So it gives up nine turns in ten, and never all.
_DEBTOR_COST = 10.0


@dataclass(slots=True)
class Debts:
    tokens: dict[Account, float] = field(default_factory=dict)

    def cost_per_token(self, account: Account) -> float:
        return _DEBTOR_COST if account in self.tokens else 1.0

    def borrow(self, account: Account, tokens: float) -> None:
        owed = self.tokens.pop(account, 0.0) + tokens
        if owed > 0:
            self.tokens[account] = owed

    def repay(self, queue_class: str, turn_tokens: float) -> None:
        """Each tenant of the class has had a turn of this size, which its debtors gave up."""
        for account in [account for account in self.tokens if account[0] == queue_class]:
            self.borrow(account, -turn_tokens * (1 - 1 / _DEBTOR_COST))

    def cancel_out(self, rivals: Collection[Account]) -> None:
        """What all of them owe, they owe to each other. So one that is alone owes nothing."""
        common = min((self.tokens.get(account, 0.0) for account in rivals), default=0.0)
        for account in rivals:
            self.borrow(account, -common)
