"""Who holds which page of the cache. The keys and values themselves are on the device."""

import collections
import hashlib
from collections.abc import Iterable, Iterator

from jax_ops.engine.generation.request import Ids

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def prefix_keys(ids: Ids) -> Iterator[bytes]:
    """For each full page of `ids`, a name for all the ids up to its end."""
    digest, data, page_bytes = hashlib.blake2b(digest_size=16), ids.tobytes(), PAGE_SIZE * ids.itemsize
    for end in range(page_bytes, len(data) + 1, page_bytes):
        digest.update(data[end - page_bytes : end])
        yield digest.digest()


class Pages:
    """A free page keeps its key until it is taken, so a prefix outlives the prompts that had it."""

    def __init__(self, count: int) -> None:
        self._holders = [0] * count
        self._blank = list(range(count - 1, -1, -1))  # free and without a key; the last is the next to be taken
        self._cached = collections.OrderedDict[int, None]()  # free with a key; the first is the next to lose it
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def take(self, count: int) -> list[int]:
        """Of those that are available."""
        kept = max(0, len(self._blank) - count)
        pages, self._blank[kept:] = self._blank[kept:][::-1], []
        while len(pages) < count:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            pages.append(page)
        for page in pages:
            self._holders[page] = 1
        return pages

    def share(self, table: list[int]) -> list[int]:
        """A copy of `table`, which holds the same pages."""
        for page in table:
            self._holders[page] += 1
            self._cached.pop(page, None)
        return table.copy()

    def release(self, table: list[int]) -> None:
        for page in reversed(table):  # the start of a prefix is the likeliest to be wanted again
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._cached[page] = None
            else:
                self._blank.append(page)

    def publish(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        """Offers full pages to later prompts. None is written again until it is free and taken."""
        for page, key in zip(pages, keys, strict=True):
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def share_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """A table with the pages of as many leading `keys` as are published."""
        table = []
        for key in keys:
            if key not in self._page_of:
                break
            table.append(self._page_of[key])
        return self.share(table)
