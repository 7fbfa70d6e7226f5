"""Each route to a convolution's per-sample gradients, beside autograd on one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from lpk._gradients.layers import convolution
from lpk._gradients.layers.registry import RULES
from lpk._gradients.rows.layouts import Blocks

# The function, the shapes of one sample's images and of the weight, and the options.
ROUTES = {
    "looked_up": (F.conv2d, (2, 4, 7, 6), (6, 2, 3, 2), {"stride": (2, 1), "padding": (1, 2), "groups": 2}),
    "looked_up_factors": (F.conv2d, (1, 16, 4, 3), (24, 16, 3, 3), {"stride": 2, "padding": 1}),
    "looked_up_same": (F.conv3d, (1, 2, 3, 4, 5), (3, 2, 2, 1, 4), {"padding": "same", "dilation": (3, 1, 1)}),
    "looked_up_transposed": (F.conv_transpose2d, (2, 4, 3, 3), (4, 3, 3, 3), {"stride": 2, "output_padding": 1}),
    "unfolded": (F.conv2d, (2, 4, 5, 40), (6, 2, 3, 3), {"stride": 2, "dilation": 2, "padding": 1, "groups": 2}),
    "unfolded_factors": (F.conv1d, (1, 32, 20), (64, 32, 4), {"padding": "valid"}),
    "few_columns": (F.conv2d, (1, 2, 4, 18), (32, 1, 3, 3), {"padding": 1, "groups": 2}),
    "as_groups": (F.conv2d, (2, 16, 5, 5), (4, 8, 3, 3), {"padding": 1, "groups": 2}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_gives_each_samples_gradient(route, monkeypatch):
    monkeypatch.setattr(convolution, "_PIECE_ELEMENTS", 4000)
    function, (run, *image), shape, options = ROUTES[route]
    x, weight = torch.randn(3 * run, *image), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    output = function(x.double(), weight, **options)
    grad = torch.randn(output.shape)
    parts = zip(output.split(run), grad.double().split(run), strict=True)
    expected = [torch.autograd.grad(own, weight, own_grad, retain_graph=True)[0] for own, own_grad in parts]
    term = RULES[function].by_argument["weight"]({"input": x, "weight": weight, **options}, grad, Blocks(3, 0, run))
    assert type(term).__name__ == ("Factors" if route.endswith("factors") else "Dense")
    torch.testing.assert_close(term.dense(), torch.stack(expected).flatten(1).float(), rtol=1e-4, atol=1e-4)
