"""The options that a tracker and a replay share."""

import math
from dataclasses import dataclass
from pathlib import Path

from lpk._errors import LPKError, require_choice, require_fraction
from lpk._path.ledger.split import Patterns
from lpk._path.quadrature.rules import QUADRATURES
from lpk._run.figures import KERNEL_MODES
from lpk._storage.files import PathLike


@dataclass(frozen=True)
class LedgerOptions:
    quadrature: str
    rtol: float
    kernel: str
    spill_dir: Path | None
    parts: Patterns | None = None
    tokens: bool = False
    steps: float = math.inf  # how many the run has yet to take, where that is known

    @staticmethod
    def checked(quadrature: str, rtol: float, kernel: str, spill_dir: PathLike | None) -> "LedgerOptions":
        require_choice("quadrature", quadrature, QUADRATURES)
        require_choice("kernel", kernel, KERNEL_MODES)
        require_fraction("rtol", rtol)
        if spill_dir is not None and not Path(spill_dir).is_dir():
            raise LPKError(f"spill_dir {spill_dir} is not a folder; make it first.")
        return LedgerOptions(quadrature, float(rtol), kernel, None if spill_dir is None else Path(spill_dir).absolute())
