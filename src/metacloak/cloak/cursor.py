"""A position in a deterministic sequence of operations, from which a loop resumes."""

from collections.abc import Callable, Iterable, Iterator


class OperationCursor:
    """Counts a loop's operations. A resumed loop skips the first `completed_count` of them.

    Checkpoints store the count, so adding, removing or reordering operations invalidates them.
    """

    def __init__(self, completed_count: int = 0) -> None:
        self.completed_count, self._skip_count = completed_count, completed_count

    def iterate[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield the `items` that have not been completed. Each is one operation."""
        for item in items:
            if self._skip_count:
                self._skip_count -= 1
            else:
                self.completed_count += 1
                yield item

    def call[*Args](self, function: Callable[[*Args], object], *arguments: *Args) -> None:
        """Call `function` as one operation, unless that has been completed."""
        for _ in self.iterate([None]):
            function(*arguments)
