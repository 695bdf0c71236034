"""The names of the checks. `--help` imports this module, so it does not import NumPy."""

import reprlib
from collections.abc import Iterable

from sqlcbir.errors import OptionError

# What each check finds, in the order of the results.
CHECK_DESCRIPTIONS = {
    "unreadable": "Files that ingest could not decode.",
    "leak": "Images that are also in an earlier split, as a copy, crop or edit.",
    "wrong_label": "Images that look like those of another label.",
    "outlier": "Images that resemble no others, or fit none of the labels.",
    "duplicate": "Copies of another image in the same split.",
    "blurry": "Images with no part in focus, or with motion blur.",
    "dark": "Dark images without highlights.",
    "overexposed": "Images that are washed out, or mostly clipped to white.",
    "low_information": "Blank or almost uniform images.",
    "odd_size": "Images much smaller, larger or narrower than the others.",
}


class CheckSkippedError(Exception):
    """A check does not apply. Its message is the reason, which the audit reports instead of raising it."""


def parse_checks(names: str | Iterable[str] | None) -> list[str]:
    """Return the checks in `names` in the order of the results, or all of them if `names` is empty or None."""
    requested = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if names is None or not requested:
        return list(CHECK_DESCRIPTIONS)
    for name in requested:
        if not isinstance(name, str) or name not in CHECK_DESCRIPTIONS:
            raise OptionError(f"There is no check {reprlib.repr(name)}. There are {', '.join(CHECK_DESCRIPTIONS)}.")
    return [name for name in CHECK_DESCRIPTIONS if name in requested]
