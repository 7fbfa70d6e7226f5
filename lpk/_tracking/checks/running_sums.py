"""Measuring what torch loses where it keeps a parameter's gradient in half precision while it sums over the rows.

Its CPU kernels for LayerNorm and for embeddings do so, and the error grows with the rows: in bfloat16 it reaches a
fifth of the gradient at a thousand. The shares are summed in float32, and do not have it.
"""

from collections.abc import Collection

import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.rows.layouts import Blocks, Rows
from lpk._gradients.tracing.calls import LayerCall
from lpk._isolation.model import TrackedModel


def running_sum_errors(
    call: LayerCall, grad: Tensor, rows: Rows, model: TrackedModel, by_autograd: Collection[str]
) -> list[tuple[str, Tensor]]:
    """Amounts that add up, for each parameter of `call`, to torch's gradient of it less the sum of its shares.

    The call is run again for that. The parameters `by_autograd` have their shares from torch, a sample at a time.
    """
    if grad.element_size() > 2 or not grad.is_cpu or call.function not in (F.layer_norm, F.embedding):
        return []
    if not rows.size or rows.leaves_out(grad):  # a gradient that has no owner is no rounding
        return []
    derived = {name for source in call.sources.values() if not source.is_parameter for name in source.names}
    skip = derived.intersection(by_autograd)  # the way back to these may be the very reason why no rule serves
    whole = call.shares(0, grad, Blocks(1), model, skip, model.parameters)
    parts = call.shares(0, grad, rows, model, skip, by_autograd)
    return [(name, term.total()) for name, term, _ in whole] + [(name, -term.total()) for name, term, _ in parts]
