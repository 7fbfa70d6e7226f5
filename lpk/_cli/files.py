"""The files and folders named on the command line, and the limits on their size."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from lpk._errors import LPKError
from lpk._load import load
from lpk._memory import format_bytes
from lpk.influence._figures import Result

MOST_RUN_BYTES = 4 * 2**30
MOST_DATA_BYTES = 2**30
MOST_TEXT_BYTES = 64 * 2**20


def require_file(path: Path, expected: str, limit: int, remedy: str) -> None:
    """Refuse anything but a file of at most `limit` bytes. `expected` describes it, and `remedy` is for a large one."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise LPKError(f"{path} does not exist; expected {expected}.") from None
    except OSError as error:
        raise LPKError(f"Could not read {path}: {error.strerror}.") from error
    if not path.is_file():
        raise LPKError(f"{path} is not a file; expected {expected}.")
    if size > limit:
        raise LPKError(f"{path} takes {format_bytes(size)}, and the limit is {format_bytes(limit)}. {remedy}")


def read_result(path: Path) -> Result:
    if (saved := path / "sgd.safetensors").is_file():
        raise LPKError(f"{path} is a folder; name one of its runs, such as {saved}.")
    if not path.is_dir():  # of another folder, `load` knows what it may be
        require_file(path, "a file that run.save() wrote", MOST_RUN_BYTES, "Open it in Python with lpk.load.")
    return load(path)


def read_lines(path: Path | None, count: int, members: str) -> list[str] | None:
    if path is None:
        return None
    expected = f"one line for each of the run's {count} {members}"
    require_file(path, f"text with {expected}", MOST_TEXT_BYTES, "Shorten its lines.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except (OSError, UnicodeDecodeError) as error:
        raise LPKError(f"Could not read {path} as text ({error}). Save it as UTF-8.") from error
    if len(lines) < count or any(lines[count:]):
        raise LPKError(f"{path} has {len(lines)} lines; it needs {expected}, in their order and with no header.")
    return lines[:count]


def require_replaceable(path: Path, beginnings: Sequence[str], what: str, inputs: Iterable[Path | None]) -> None:
    """Refuse to overwrite `path` unless it is empty or has one of the `beginnings`, and is none of `inputs`."""
    if not path.exists():
        return
    if any(source and path.samefile(source) for source in inputs):
        raise LPKError(f"The {what} would replace {path}, which it is made from. Name another file.")
    if path.is_file():
        with path.open("rb") as file:
            found = file.read(max(map(len, expected := tuple(text.encode() for text in beginnings))))
        if not found or found.lower().startswith(expected):
            return
    raise LPKError(f"{path} exists, and is not an earlier {what}. Name another file, or remove that one.")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LPKError(f"Could not make the folder {path}: {error.strerror}. Pass another --out.") from error
