"""The simulated GPU's memory and its stream.

A "cuda" tensor is a host tensor whose storage bears a mark. As on a real GPU, it can't be mixed
with the host's tensors, and to read it is to wait for the device.
"""

import os
import time
from collections import Counter
from contextlib import contextmanager

import torch
from torch._C import DisableTorchFunction
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

#: "launches", "waits" and "replays" so far. A replay launches all that its graph holds.
COUNTS = Counter()
#: By name, the Python of vLLM's custom ops. A graph holds their kernels, and not them.
PYTHON_OPS = {}


class State:
    index = 0
    #: During a capture, the launches so far.
    tape = None


_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
# The shape of these results depends on the values.
_READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_READS |= {"__contains__", "is_nonzero"}
_RESHAPES = {"squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "requires_grad_"}
_MAY_MIX = {"copy_", "__setitem__", "__getitem__", "_has_compatible_shallow_copy_type", "__set__"}
_MAY_MIX |= {"expand_as", "view_as", "reshape_as", "is_set_to"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MOVES = {"to", "cpu", "cuda", "type_as"}


def is_cuda(device):
    named = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return named or type(device) is int


def on_device(tensor):
    with DisableTorchFunction():
        return "on_gpu" in vars(_storage(tensor))


def _storage(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):  # transformers makes masks under vmap
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def mark(result):
    for tensor in tensors_in(result):
        _storage(tensor).on_gpu = True
    return result


def tensors_in(thing):
    if isinstance(thing, torch.Tensor):
        return [thing]
    if isinstance(thing, (list, tuple)):
        return [tensor for item in thing for tensor in tensors_in(item)]
    return []


def check(holds, message):
    if not holds:
        raise RuntimeError(f"CUDA error: {message}")


def within(indices, size):
    check(not indices.numel() or 0 <= indices.min() <= indices.max() < size, "an illegal address")
    return indices.long()


def wait(why):
    """The host waits for the device, which hangs while the file `SIMULATED_GPU_HANG` exists."""
    _not_in_capture(why)
    COUNTS["waits"] += 1
    while os.path.exists(os.environ.get("SIMULATED_GPU_HANG", "")):
        time.sleep(0.1)


def _not_in_capture(why):
    if State.tape is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")


def launch(function, args, kwargs, results=()):
    """Count a launch that was just run, and keep it if a graph is being captured."""
    COUNTS["launches"] += 1
    if State.tape is not None:
        args, kwargs = tree_map(_frozen, (tuple(args), kwargs))
        State.tape.append((function, args, kwargs, [(i, own.detach()) for i, own in results]))


def _frozen(value):
    """A graph keeps a device tensor's address and shape, and the value of anything else."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach() if on_device(value) else value.clone()


class Graph:
    def __init__(self):
        self.tape = []

    def pool(self):
        return None

    def replay(self):
        COUNTS.update(launches=len(self.tape), replays=1)
        with DisableTorchFunction(), torch.inference_mode():
            for function, args, kwargs, results in self.tape:
                again = tensors_in(function(*args, **kwargs))
                for index, tensor in results:
                    tensor.copy_(again[index])


@contextmanager
def capture(graph, pool=None, stream=None):
    State.tape = graph.tape
    try:
        yield
    finally:
        State.tape = None


class Memory(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args[0])
        if python := PYTHON_OPS.get(getattr(func, "_qualified_op_name", None) or _op_name(func)):
            with self:
                return python(*args, **kwargs or {})
        return run(func, args, dict(kwargs or {}))


def _op_name(func):
    return getattr(getattr(func, "_overloadpacket", None), "_qualified_op_name", None)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and on_device(tensor):
        device = torch.device("cuda", State.index)
        return {"device": device, "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def run(func, args, kwargs):
    name = getattr(func, "__name__", "")
    kwargs.pop("pin_memory", None)
    if name in _MOVES and args and isinstance(args[0], torch.Tensor):
        return _move(name, *args, **kwargs)
    if name == "pin_memory":
        return args[0].clone()
    given = tensors_in((args, tuple(kwargs.values())))
    there = [tensor for tensor in given if on_device(tensor)]
    device = kwargs.get("device")
    if not (there or is_cuda(device)):
        return func(*args, **kwargs)
    if is_cuda(device):
        kwargs["device"] = "cpu"
    if name in _FROM_DATA:
        inherits = device is None and isinstance(args[0], torch.Tensor)
        with DisableTorchFunction():
            made = func(*args, **kwargs)
        return _move("to", made, "cuda" if inherits else device or "cpu")
    _check(name, args, kwargs, given, there)
    with DisableTorchFunction():
        result = func(*args, **kwargs)
        if name == "__set__" or not (device is None or is_cuda(device)):
            return result
        known = {id(_storage(tensor)) for tensor in given}
        made = enumerate(tensors_in(result))
        fresh = [(i, own) for i, own in made if id(_storage(own)) not in known]
        mark([own for _, own in fresh])
        writes = result is None or kwargs.get("out") is not None or kwargs.get("inplace")
        writes = writes or name.startswith("__i") or (name[-1:] == "_" != name[-2:-1])
        allocates = name in ("empty", "empty_like", "new_empty")
        if (fresh or writes) and not (allocates or name in _RESHAPES or name in _READS):
            launch(func, args, kwargs, fresh)
    return result


def _check(name, args, kwargs, given, there):
    """Refuse what torch refuses on a GPU, and note what it would wait for."""
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
    here = [tensor for tensor in given if tensor.dim() and not on_device(tensor)]
    indexes = name in ("__getitem__", "__setitem__")
    index = (args[1] if isinstance(args[1], tuple) else (args[1],)) if indexes else ()
    if indexes and not on_device(args[0]) and any(map(on_device, tensors_in(index))):
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    if here and there and name not in _MAY_MIX and not kwargs.get("device"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name == "copy_" and on_device(args[0]) != on_device(args[1]):
        _transfer(kwargs.get("non_blocking") or args[2:] == (True,))
    elif indexes:
        masks = any(tensor.dtype == torch.bool for tensor in tensors_in(index))
        fills = name == "__setitem__" and len(index) == 1 and not tensors_in(args[2])
        bounds = [(own.start, own.stop) for own in index if isinstance(own, slice)]
        scalars = any(not tensor.dim() for tensor in tensors_in((index, bounds)))
        if here or scalars or (masks and not fills) or any(isinstance(i, list) for i in index):
            wait("an index that the host must know")
    elif name in _READS or (name, len(args)) == ("where", 1):
        wait(name)
    elif name == "repeat_interleave" and len(given) > 1 and "output_size" not in kwargs:
        wait("the sum of the repeats")


def _transfer(non_blocking):
    _not_in_capture("a copy between host and device")
    COUNTS["launches"] += 1
    if not non_blocking:
        wait("a copy")


def _move(name, tensor, *args, copy=False, **kwargs):
    was, dtype, non_blocking, device = on_device(tensor), None, kwargs.get("non_blocking"), name
    with DisableTorchFunction():
        if name in ("to", "type_as"):
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], torch.Tensor) and on_device(args[0]):
                device = "cuda"
        goes = was if device is None else is_cuda(device)
        target = "cpu" if goes or was else device
        if str(device) == "meta":
            target = device
        result = tensor.to(target, dtype, copy=copy or goes != was)
        if goes != was:
            _transfer(non_blocking)
        elif goes and result is not tensor:
            launch(torch.Tensor.to, (tensor, result.dtype), {}, [(0, result)])
        return mark(result) if goes else result
