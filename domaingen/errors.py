"""What a command tells its user when something is wrong or worth knowing."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """A problem that the user can fix. Its message names the file or flag, and the remedy."""


_held: list[list[str]] = []
already_noted: set[str] = set()


def note(message: str) -> None:
    if _held:
        _held[-1].append(message)
    else:
        print(message, file=sys.stderr, flush=True)


def note_once(message: str) -> None:
    """For what many runs of one command have in common."""
    if _held or message not in already_noted:
        note(message)
    if not _held:
        already_noted.add(message)


@contextmanager
def held_notes() -> Iterator[list[str]]:
    """Collects the notes instead of printing them."""
    _held.append([])
    try:
        yield _held[-1]
    finally:
        _held.pop()


def explain(error: BaseException) -> str | None:
    """The message for a fault of the input or the machine; None for a bug, which keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free disk space, then run the same command again."
    out_of_memory = any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and out_of_memory):
        return (
            "out of memory. Lower --batch-size, --image-size or --jobs, add --frozen, or choose a smaller --backbone."
        )
    return None


@contextmanager
def clear_errors() -> Iterator[None]:
    """Wraps a command, so that it ends with a message and an exit status instead of a traceback."""
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]  # for any file name
    try:
        yield
    except KeyboardInterrupt:
        note("\ninterrupted. Run the same command again to continue.")
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None
        sys.exit(141)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def progress_bar(items: Iterable[Any] | None = None, **settings: Any) -> Any:
    """A moving bar on a terminal; in a file, a line each minute."""
    from tqdm import tqdm  # --help needs no installed package

    if sys.stderr.isatty():
        return tqdm(items, mininterval=0.5, delay=1, **settings)
    line = "{desc} {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]\n"
    each_minute = {"mininterval": 60, "maxinterval": 60, "delay": 60, "bar_format": line, "leave": True}
    return tqdm(items, **(settings | each_minute))
