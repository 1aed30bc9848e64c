"""Remembers the pages of global memory that a run overwrites, so that the run can be undone."""

from collections.abc import Callable

import numpy as np

from tilesweep.emulator.arrays import Array, distinct, every
from tilesweep.emulator.buffer import PAGE_BITS


class Journal:
    def __init__(self, pages: int, view: Callable[[int], Array]) -> None:
        """`view` gives the bytes of a page of the packed address space."""
        self._view = view
        self._saved = np.zeros(pages, np.bool_)
        self._originals: dict[int, bytes] = {}

    def before_write(self, addresses: Array) -> None:
        pages = addresses >> PAGE_BITS
        if not every(saved := self._saved.take(pages)):
            new = distinct(pages[~saved])
            self._saved[new] = True
            self._originals.update((page, self._view(page).tobytes()) for page in new.tolist())

    def changes(self) -> dict[int, bytes]:
        """The present bytes of each page that differs from its original."""
        present = {page: self._view(page).tobytes() for page in self._originals}
        return {page: data for page, data in present.items() if data != self._originals[page]}

    def undo(self) -> None:
        for page, original in self._originals.items():
            self._view(page)[:] = np.frombuffer(original, np.uint8)

    def first_difference(self, changes: dict[int, bytes]) -> int | None:
        """The lowest address at which memory is not as an earlier run's `changes` left it."""
        own = self.changes()
        for page in sorted(own.keys() | changes.keys()):
            present = self._view(page)
            other = np.frombuffer(changes.get(page) or self._originals[page], np.uint8)
            if len(different := (present != other).nonzero()[0]):
                return (page << PAGE_BITS) + int(different[0])
        return None
