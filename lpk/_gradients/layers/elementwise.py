"""Rules for a parameter that is added to the data, multiplied with it, or repeated for each sample."""

from torch import Tensor

from lpk._gradients.forms.terms import Term
from lpk._gradients.layers.registry import Arguments, Rule, added, register, spellings, summed_to
from lpk._gradients.rows.layouts import Rows


def _times(name: str, by: str) -> Rule:
    return lambda arguments, grad, rows: summed_to(grad * arguments[by], arguments[name].shape, rows)


def _repeated(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["input"].shape
    tiled = any(length not in (1, full) for length, full in zip(reversed(shape), reversed(grad.shape), strict=False))
    return None if tiled or 0 in shape else summed_to(grad, shape, rows)


_SUMS = spellings("add", "add_", "__add__", "__radd__", "__iadd__")
_DIFFERENCES = spellings("sub", "sub_", "__sub__", "__isub__")
PRODUCTS = spellings("mul", "__mul__", "__rmul__")
register(_SUMS, "input other", "elementwise", input=added("input"), other=added("other", "alpha"))
register(_DIFFERENCES, "input other", "elementwise", input=added("input"), other=added("other", "alpha", sign=-1))
register(PRODUCTS, "input other", "elementwise", input=_times("input", "other"), other=_times("other", "input"))
register(spellings("div", "__truediv__"), "input other", "elementwise")
register(spellings("expand", "expand_as", "broadcast_to", "repeat", "tile"), "input", "broadcast", input=_repeated)
