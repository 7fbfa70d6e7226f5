"""Rules for tables whose rows are looked up: embeddings, bags of them, and plain indexing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.forms.terms import Factors, Term
from lpk._gradients.layers.registry import Arguments, outer_products, register
from lpk._gradients.rows.layouts import Rows, by_sample

_MAX_MODE = 2  # torch.embedding_bag's number for mode="max"


def _embedding_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    if not rows.before(grad.ndim - 1):
        return None
    height = arguments["weight"].shape[0]
    index = rows.positions(arguments["input"].long(), 1)[..., 0]
    values = rows.positions(grad, grad.shape[-1])
    if arguments.get("padding_idx") is not None:
        values = values * (index != arguments["padding_idx"] % height)[..., None]
    if arguments.get("scale_grad_by_freq"):
        values = values * _frequency_factors(F.embedding, arguments)[index]
    return Factors(index, values, height)


def _frequency_factors(lookup: Callable[..., Tensor], arguments: Arguments) -> Tensor:
    """Return what `scale_grad_by_freq` multiplies each row of the table's gradient by: shape (height, 1).

    torch is asked, with a table of one column, since its kernels do not all count alike.
    """
    column = arguments["weight"].new_ones(len(arguments["weight"]), 1).requires_grad_()
    call = {**arguments, "weight": column, "max_norm": None} | dict.fromkeys(arguments.keys() & {"per_sample_weights"})
    with torch.enable_grad():
        sums = (lookup(**call | {"scale_grad_by_freq": scales}).sum() for scales in (True, False))
        scaled, plain = (torch.autograd.grad(total, column)[0] for total in sums)
    return torch.where(plain > 0, scaled / plain, 0)


def _indexed_table(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    table, index = arguments["input"], arguments["index"]
    if table.ndim != 2 or not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        return None
    return _embedding_weight({"weight": table, "input": index.to(grad.device) % len(table)}, grad, rows)


def _bag_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    """Give each word its bag's gradient, times its weight in the bag."""
    if not rows.before(1) or arguments["input"].is_nested:
        return None
    table, mode, padding = arguments["weight"], arguments.get("mode", "mean"), arguments.get("padding_idx")
    words, starts, bags = _bags(arguments, len(grad))
    weights = grad.new_ones(len(words)) if padding is None else (words != padding % len(table)).to(grad)
    places = rows.places(grad.shape[:1]).to(grad.device)
    if mode == "max":  # each feature goes to the word that it came from, which may be in the bag several times
        chosen = torch.embedding_bag(table, words, starts, False, _MAX_MODE, False, None, False, padding)[3]
        is_chosen = (words[:, None] == chosen[bags]) * weights[:, None]
        shares = grad / torch.zeros_like(grad).index_add_(0, bags, is_chosen).clamp_(min=1)
        index, values = by_sample(places[bags], rows.size, words[:, None], is_chosen.mul_(shares[bags]))
        return Factors(index[..., 0], values, len(table))
    if mode == "mean":
        weights /= grad.new_zeros(len(grad)).index_add_(0, bags, weights).clamp_(min=1)[bags]
    if arguments.get("per_sample_weights") is not None:
        weights *= arguments["per_sample_weights"].flatten()[: len(words)]
    if arguments.get("scale_grad_by_freq"):
        weights *= _frequency_factors(F.embedding_bag, arguments)[words, 0]
    # Long bags from a short table are a linear map of each bag's counts, which take less room than a row for each word
    # does once samples are padded to the longest.
    if len(grad) * len(table) <= 2 * len(words) * grad.shape[1]:
        counts = grad.new_zeros(len(grad) * len(table)).index_add_(0, bags * len(table) + words, weights)
        return outer_products(counts.view(len(grad), -1), grad, rows)
    index, own_bags, own_weights = by_sample(places[bags], rows.size, words[:, None], bags[:, None], weights[:, None])
    # As bags of one word each, the gradient's rows are looked up and weighted in one pass.
    values = F.embedding_bag(own_bags.view(-1, 1), grad, mode="sum", per_sample_weights=own_weights.view(-1, 1))
    return Factors(index[..., 0], values.view(rows.size, -1, grad.shape[1]), len(table))


def _bags(arguments: Arguments, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the words end to end, the place where each of the `count` bags starts, and each word's bag."""
    words = arguments["input"].long()
    offsets = torch.arange(count, device=words.device) * words.shape[1] if words.ndim == 2 else arguments["offsets"]
    words, starts = words.flatten()[: int(offsets[count]) if len(offsets) > count else None], offsets[:count].long()
    return words, starts, torch.searchsorted(starts, torch.arange(len(words), device=words.device), right=True) - 1


_OPTIONS = "max_norm norm_type scale_grad_by_freq"
_BAG_OPTIONS = "mode sparse per_sample_weights include_last_offset padding_idx"
register([F.embedding], f"input weight padding_idx {_OPTIONS}", "by_token", weight=_embedding_weight)
register([F.embedding_bag], f"input weight offsets {_OPTIONS} {_BAG_OPTIONS}", weight=_bag_weight)
register([Tensor.__getitem__], "input index", input=_indexed_table)
