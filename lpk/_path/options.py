"""The options that a tracker and a replay share."""

from dataclasses import dataclass
from pathlib import Path

from lpk._errors import LPKError, require_choice, require_fraction
from lpk._files import PathLike
from lpk._path.quadrature import QUADRATURES
from lpk._path.split import Patterns
from lpk._run.figures import KERNEL_MODES


@dataclass(frozen=True)
class Options:
    quadrature: str
    rtol: float
    kernel: str
    spill_dir: Path | None
    parts: Patterns | None = None
    tokens: bool = False

    @staticmethod
    def checked(quadrature: str, rtol: float, kernel: str, spill_dir: PathLike | None) -> "Options":
        require_choice("quadrature", quadrature, QUADRATURES)
        require_choice("kernel", kernel, KERNEL_MODES)
        require_fraction("rtol", rtol)
        if spill_dir is not None and not Path(spill_dir).is_dir():
            raise LPKError(f"spill_dir {spill_dir} is not a folder; make it first.")
        return Options(quadrature, float(rtol), kernel, None if spill_dir is None else Path(spill_dir).absolute())
