"""The names of a recording's files. docs/formats.md says what each holds."""

import re
from pathlib import Path

START, END, LOCK = "start.safetensors", "end.safetensors", ".recording.lock"
# It is there until the recording is closed, since on a full disk no file could be written later. It may hold a reason.
UNFINISHED = "unfinished"
# Up to format version 4, a recording had this in place of END, and only if tracking had stopped early.
STOP = "stop.safetensors"
_OWN_FILE = re.compile(
    r"\.?(start|end|stop|(step|checkpoint)-\d+)\.safetensors(\.\w+\.partial)?|steps-\d+\.lpk|" + UNFINISHED
)


def log_name(first_step: int) -> str:
    return f"steps-{first_step:08d}.lpk"


def single_name(kind: str, number: int) -> str:
    """The file that a "step" or a "checkpoint" had to itself, up to format version 4."""
    return f"{kind}-{number:08d}.safetensors"


def log_numbers(folder: Path) -> list[int]:
    return _numbers(folder, r"steps-(\d+)\.lpk")


def single_numbers(folder: Path, kind: str) -> list[int]:
    return _numbers(folder, kind + r"-(\d+)\.safetensors")


def _numbers(folder: Path, pattern: str) -> list[int]:
    matches = (re.fullmatch(pattern, path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def own_files(folder: Path) -> list[Path]:
    """The files of a recording in `folder`. Removing them in order, all but UNFINISHED, leaves one of fewer steps."""
    found = (path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name))
    return sorted(found, key=lambda path: (path.name == END, path.name), reverse=True)
