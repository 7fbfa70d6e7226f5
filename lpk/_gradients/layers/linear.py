"""Rules for linear layers, and for matrix products with a parameter on the right."""

import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.forms.terms import Term
from lpk._gradients.layers.experts import batched_matrices
from lpk._gradients.layers.registry import Arguments, added, outer_products, register, spellings
from lpk._gradients.rows.layouts import Rows


def _linear_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    return outer_products(grad, arguments["input"], rows)


def _addmm_matrix(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    return outer_products(arguments["mat1"], grad * arguments["alpha"] if "alpha" in arguments else grad, rows)


def _matmul_right(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    data, weight = arguments["input"], arguments["other"]
    if weight.ndim > 2:
        return batched_matrices(data, weight, grad, rows)
    return outer_products(data, grad[..., None] if weight.ndim == 1 else grad, rows)


register([F.linear], "input weight bias", "matrix_product", weight=_linear_weight, bias=added("bias"))
register(spellings("addmm"), "input mat1 mat2", "matrix_product", mat2=_addmm_matrix, input=added("input", "beta"))
register(spellings("matmul", "__matmul__", "mm", "mv"), "input other", "matrix_product", other=_matmul_right)
