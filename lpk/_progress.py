"""Progress bars that stay out of logs."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(show: bool, description: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    return tqdm(items, description, leave=False, disable=None if show else True, **options)
