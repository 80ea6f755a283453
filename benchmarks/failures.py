"""One candidate's failure is recorded in its entry, and spares the other candidates."""

import contextlib
import traceback
from collections.abc import Iterator

from benchmarks.results import Entry

_MESSAGE_LENGTH = 600


@contextlib.contextmanager
def recording_failure(entry: Entry) -> Iterator[None]:
    """An exception marks `entry` as failed, and goes no further."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error, limit=-3, chain=False)
        entry.update(status="failed", message=f"{type(error).__name__}: {error}"[:_MESSAGE_LENGTH])
