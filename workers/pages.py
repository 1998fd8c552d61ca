"""Which pages of the cache are free."""

from array import array

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    def __init__(self, count: int) -> None:
        self.count = count
        # Last freed, first taken: a lightly used cache touches little memory.
        self.spare = array("i", range(count - 1, -1, -1))

    @property
    def free(self) -> int:
        return len(self.spare)

    def extend(self, pages: array, tokens: int) -> bool:
        """Add pages until `pages` holds that many tokens; or add none and return False."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            pages.append(self.spare.pop())
        return True

    def release(self, pages: array) -> None:
        while pages:
            self.spare.append(pages.pop())
