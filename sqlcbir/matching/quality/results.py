"""Result types of the quality comparison of two copies."""

from enum import IntEnum
from typing import NamedTuple


class AdvantageKind(IntEnum):
    """The category of an advantage. A lower value takes precedence."""

    INTEGRITY = 0
    DETAIL = 1
    METADATA = 2
    COLOR_SPACE = 3
    GENERATION = 4
    CONTENTS = 5
    FORMAT = 6


class QualityAdvantage(NamedTuple):
    """One respect in which a copy is better than the other."""

    kind: AdvantageKind
    description: str  # A predicate that completes "it ..." or "the keeper ...".
    prevents_deletion: bool = True  # Whether deleting the file would lose information.


class QualityComparison(NamedTuple):
    """The advantages of each of two copies, sorted by precedence."""

    first_advantages: list[QualityAdvantage]
    second_advantages: list[QualityAdvantage]
    uncertainty_reason: str | None  # A message that says why neither file may be deleted.
    is_same_exposure: bool = False  # True if their noise or their capture times prove it.
    are_sibling_frames: bool = False  # True if they have one size and encoding but differ, as time-lapse frames do.

    def swap_sides(self) -> QualityComparison:
        """Return this comparison with the first and the second copy exchanged."""
        return self._replace(first_advantages=self.second_advantages, second_advantages=self.first_advantages)

    @property
    def is_first_better(self) -> bool:
        """Whether the first copy's best advantage takes precedence over all of the second's."""
        return bool(self.first_advantages) and (
            not self.second_advantages or self.first_advantages[0].kind < self.second_advantages[0].kind
        )

    def get_keep_reason(self) -> str | None:
        """Return why the second copy must be retained, or None if it can be deleted when the first is retained."""
        if self.uncertainty_reason:
            return self.uncertainty_reason
        if self.swap_sides().is_first_better:
            return f"it {self.second_advantages[0].description}"
        for advantage in self.second_advantages:
            if advantage.prevents_deletion:
                return f"it {advantage.description}"
        return None
