"""A device that computes with the CPU's kernels, and is as strict as a GPU.

Its tensors are plain ones on torch's PrivateUse1 backend, whose storages point into the CPU's memory. Like CUDA, it
refuses a call that mixes them with the CPU's, has a generator of its own, and runs backward passes on another thread.
Like MPS, it has no float64, and a linear map is one node of the autograd graph. Registering it cannot be undone.
"""

import contextlib
import functools

import torch
from torch import Tensor
from torch.utils import backend_registration

NAME = "imitated"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only change sizes, strides or the storage, so the CPU's kernels serve as they are.
METADATA = ("as_strided", "view", "_reshape_alias", "unfold", "set_.source_Tensor", "set_.source_Storage", "is_set_to")
METADATA += ("set_.source_Storage_storage_offset", "view_as_real", "view_as_complex")
INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # which take indices from the CPU
GENERATOR = torch.Generator()
LIBRARIES = []  # kernels last only as long as their library


class DeviceModule:
    """What `torch.cuda` is to CUDA."""

    has_float64 = False  # a test may give it that, as CUDA has

    _initialized = True
    device = contextlib.nullcontext
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed = manual_seed_all = staticmethod(GENERATOR.manual_seed)
    get_rng_state = staticmethod(lambda device=None: GENERATOR.get_state())
    set_rng_state = staticmethod(lambda state, device=None: GENERATOR.set_state(state))


def refuse_float64(dtype):
    if dtype == torch.float64 and not DeviceModule.has_float64:
        raise TypeError("The imitated device has no float64.")


def on_device(host, tensor=None):
    """A tensor of the device on the memory of `host`: a new one, or else `tensor`."""
    refuse_float64(host.dtype)
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *place)


def on_host(tensor):
    """A tensor of the CPU on the memory of `tensor`."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().memory, *place)


def each(function, value):
    return type(value)(each(function, item) for item in value) if isinstance(value, list | tuple) else function(value)


def run_on_cpu(operator, compute, /, *args, **kwargs):
    """The kernel of `operator`: check where the arguments are, and call `compute` on their memory."""
    pairs = {}

    def to_host(value, may_be_on_cpu=False):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, Tensor) and not value.is_cpu:
            host = on_host(value)
            pairs[id(host)] = host, value
            return host
        if isinstance(value, Tensor) and value.ndim and not may_be_on_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu.")
        return value

    def to_device(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in pairs:
            return on_device(value)
        tensor = pairs[id(value)][1]
        return tensor if tensor.shape == value.shape else on_device(value, tensor)  # an `out` may have been resized

    with torch._C.DisableTorchFunction():
        indexes = operator.overloadpacket in INDEXING
        args = [each(functools.partial(to_host, may_be_on_cpu=indexes and n == 1), arg) for n, arg in enumerate(args)]
        kwargs = {name: each(to_host, value) for name, value in kwargs.items()}
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return each(to_device, compute(*args, **kwargs))
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a generator of {NAME}, but {operator} got one of cpu.")
        with torch.random.fork_rng([]):
            torch.set_rng_state(GENERATOR.get_state())
            result = compute(*args, **kwargs)
            GENERATOR.set_state(torch.get_rng_state())
        return each(to_device, result)


def copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if not source.is_cpu:
            refuse_float64(target.dtype)  # MPS casts before it transfers
        (target if target.is_cpu else on_host(target)).copy_(source if source.is_cpu else on_host(source))
    return target


def cloned(storage, usual=torch.UntypedStorage.clone):
    """For `deepcopy`. A backend that is written in Python has no allocator, so torch's own method would crash."""
    if storage.device.type != NAME:
        return usual(storage)
    return on_device(torch.empty(0, dtype=torch.uint8).set_(storage.memory).clone()).untyped_storage()


def linear_backward(x, grad, weight, wanted):
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0) if wanted[2] else None


def lstm_cell(of_input, of_hidden, memory, input_bias=None, hidden_bias=None):
    gates = of_input + of_hidden if input_bias is None else of_input + of_hidden + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory, gates


def gru_cell(of_input, of_hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return candidate + (update + hidden_update).sigmoid() * (state - candidate), candidate


def operator_named(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def register():
    """Make the device, for the rest of this process, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name for name in names if name.startswith("aten::")] + ["convolution", "convolution_backward", "linear"]
    # A pointwise kernel may be handed a number in place of a tensor, and then needs another overload.
    computed = {op: op.overloadpacket if torch.Tag.pointwise in op.tags else op for op in map(operator_named, names)}
    computed[aten.linear_backward.default] = linear_backward
    kernels = {operator: functools.partial(run_on_cpu, operator, compute) for operator, compute in computed.items()}
    for operator in map(operator_named, METADATA):
        kernels[operator] = functools.partial(operator.redispatch, CPU_KERNEL)
    kernels[aten._copy_from.default] = copy
    LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    for operator, kernel in kernels.items():
        library.impl(operator, kernel, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
    torch.UntypedStorage.clone = cloned
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `to` would untie tied weights
    return torch.device(NAME, 0)
