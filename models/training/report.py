"""What a run prints. Only the first process does."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


class Report:
    """Plain lines, under which a terminal also shows a spinner or a bar."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, soft_wrap=True, markup=False, highlight=False)

    def line(self, text: str) -> None:
        self._console.print(text, emoji=False)

    def fact(self, topic: str, text: str) -> None:
        self.line(f"{topic:<16}{text}")

    @contextlib.contextmanager
    def waiting(self, text: str) -> Iterator[Callable[[str], None]]:
        """Yields a function that changes the text."""
        with self._console.status(text) as status:
            yield status.update

    @contextlib.contextmanager
    def progress(self, start: int, total: int) -> Iterator[Callable[[], None]]:
        """Yields a function that counts one step."""
        with Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        ) as progress:
            task = progress.add_task("", total=total, completed=start)
            yield lambda: progress.advance(task)
