"""A disk-backed list, which keeps memory use independent of the number of files."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched


class Spool[Item]:
    """An append-only list that spills to a temporary file above 1 MiB. Do not append after iteration has begun."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115
        self._length = 0

    def extend(self, items: Sequence[Item]) -> None:
        """Append `items` as one pickled batch."""
        if items:
            pickle.dump(items, self._file)
            self._length += len(items)

    def extend_in_batches(self, items: Iterable[Item]) -> None:
        """Append `items` from an iterable of any length, without holding them all in memory."""
        for batch in batched(items, 256):
            self.extend(batch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        remaining_count = self._length
        while remaining_count:
            items = pickle.load(self._file)
            remaining_count -= len(items)
            yield from items

    def close(self) -> None:
        """Close and delete the temporary file."""
        self._file.close()
