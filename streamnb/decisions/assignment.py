"""Assigns visitors to the arms of an experiment, with no state."""

import bisect
import hashlib
import math
from collections.abc import Collection
from itertools import accumulate

NO_BOX = "none"  # the arm that shows nothing
_DEFAULT_CONTROLS = (NO_BOX, "popularity", "naive", "joint", "blend", "basket")  # by preference


class Experiment:
    """It runs from `start` up to `end`. `allocation` is the canonical text of its shares."""

    def __init__(
        self,
        name: str,
        shares: dict[str, float],
        start: float = -math.inf,
        end: float = math.inf,
        control: str | None = None,
    ) -> None:
        self.name, self.start, self.end, self._control = name, start, end, control
        self.allocation = " ".join(f"{arm}={share:.6g}" for arm, share in sorted(shares.items()))
        self.shares = parse_allocation(self.allocation)
        self._arms, self._bounds = list(self.shares), list(accumulate(self.shares.values()))[:-1]

    def assign_arm(self, visitor: str) -> str:
        """Logged experiments depend on this function, so it must never change."""
        digest = hashlib.sha256(f"{self.name}:{visitor}".encode()).digest()
        return self._arms[bisect.bisect(self._bounds, int.from_bytes(digest[:8]) / 2**64)]

    def get_control(self, arms: Collection[str]) -> str:
        """Return the one of `arms` that the others are compared with."""
        return next(
            arm for arm in (self._control, *_DEFAULT_CONTROLS, *arms) if arm and arm in arms
        )


def parse_allocation(allocation: str) -> dict[str, float]:
    """Return the shares by arm. Raises ValueError if `allocation` is malformed."""
    shares = {arm: float(share) for arm, share in (part.split("=") for part in allocation.split())}
    if not (len(shares) > 1 and all(0 < share <= 1 for share in shares.values())):
        raise ValueError(f"{allocation!r} does not have two or more shares between 0 and 1")
    return shares
