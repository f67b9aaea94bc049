"""Triton's kernels run in its interpreter, as launches on the simulated GPU.

Those for LoRA have a stand-in: they split each product up to 64 ways, which takes the interpreter
minutes. vLLM's checks before their launch are the real ones.
"""

import ctypes
import inspect
import re
import sys
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from support.gpu import memory
from support.gpu.memory import check, within

_interpret, _builder = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder
#: The first and the last address of each tensor of the launch that is running.
_BOUNDS = []


def _launch(self, *args, **options):
    given = {k: v for k, v in options.items() if k in self.arg_names}
    given = inspect.getcallargs(self.fn, *args, **given)
    for name, value in given.items():
        if torch.is_tensor(value) and not memory.on_device(value):
            raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton")
    function = partial(_interpreted, self)
    if re.fullmatch(r"_([bs]gmv|lora)_\w+_kernel", self.fn.__name__):
        function = _lora_slices if "SLICE_NUM" in given else partial(_lora, self.grid)
    with torch._C.DisableTorchFunction():
        function(**given)
        memory.launch(function, (), given)


def _interpreted(executor, **given):
    """The interpreter computes in numpy, which has no bfloat16."""
    from vllm_hijack.ops.triton.interpreter import with_scalars

    interpreter._patch_lang_tensor, widened = with_scalars, {}
    for name, value in given.items():
        if torch.is_tensor(value) and value.dtype == torch.bfloat16:
            whole = value.new_empty(0).set_(value.untyped_storage())
            _, wide = widened.setdefault(whole.data_ptr(), (whole, whole.float()))
            given[name] = wide.as_strided(value.shape, value.stride(), value.storage_offset())
        elif value is tl.bfloat16:
            given[name] = tl.float32
    storages = [value.untyped_storage() for value in given.values() if torch.is_tensor(value)]
    _BOUNDS[:] = [(own.data_ptr(), own.data_ptr() + own.nbytes() - 1) for own in storages]
    counting = sys.getprofile()
    sys.setprofile(None)  # `costs` would slow the interpreter tenfold
    try:
        with np.errstate(all="ignore"):
            _interpret(executor, **given)
    finally:
        sys.setprofile(counting)
    for whole, wide in widened.values():
        whole.copy_(wide)


def _checked(access, mask_at):
    def checked(self, *args):
        addresses = args[0].data[np.broadcast_to(args[mask_at].data, args[0].data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            check(any(a <= low and high <= b for a, b in _BOUNDS), "an illegal address")
        return access(self, *args)

    return checked


def _lora(grid, input_ptr, lora_ptr, out_ptr, lora_indices, **options):
    """`out += scaling * input @ lora.T`, for the rows of each sequence that has an adapter."""
    count = (grid(options) if callable(grid) else grid)[-1]
    spans = [(row, 1) for row in range(count)]
    if "seq_lens" in options:
        spans = zip(options["b_seq_start_loc"][:count].tolist(), options["seq_lens"].tolist())
    first = options.get("slice_offset", 0)
    for (start, length), slot in zip(spans, lora_indices):
        if slot != -1:
            weight = lora_ptr[within(slot, len(lora_ptr))]
            x = input_ptr[start : start + length].to(weight.dtype)
            change = x.float() @ weight.float().T * options.get("scaling", 1)
            out = out_ptr[start : start + length, first : first + len(weight)]
            out.copy_(out + change if options.get("ADD_INPUTS", True) else change)


def _lora_slices(input_ptr, lora_ptr, out_ptr, **given):
    """From 0.7 one launch does all slices of a packed projection, and is given their addresses."""
    shrinks, depth = "scaling" in given, given["K"]
    dtype = (input_ptr if shrinks else out_ptr).dtype
    for part in range(given["SLICE_NUM"]):
        address = int(lora_ptr[part]) if given["SLICE_NUM"] > 1 else lora_ptr.data_ptr()
        names = ("N", "lora_d0_stride") if shrinks else ("output_hs_ptr", "ls_d0_ptr")
        sizes = (given.get(name, 0) for name in (*names, "slice_start_loc"))
        width, stride, first = (int(own[part]) if torch.is_tensor(own) else own for own in sizes)
        x, out = (input_ptr, out_ptr[part]) if shrinks else (input_ptr[part], out_ptr)
        for slot, rows in _rows_by_adapter(given):
            at = address + slot * stride * dtype.itemsize
            stored = (ctypes.c_char * (width * depth * dtype.itemsize)).from_address(at)
            weight = torch.frombuffer(stored, dtype=dtype).view(width, depth)
            change = x[rows].to(dtype).float() @ weight.float().T * given.get("scaling", 1)
            place = rows, slice(first, first + width)
            out[place] = (change + out[place] * given.get("ADD_INPUTS", True)).to(out.dtype)


def _rows_by_adapter(given):
    names = "lora_indices", "b_seq_start_loc", "seq_lens"
    if (order := given.get("token_indices_sorted_by_lora_ids")) is not None:  # from 0.8
        names = "lora_ids", "lora_token_start_loc", "num_tokens_per_lora"
    for slot, start, length in zip(*(given[name].tolist() for name in names)):
        rows = slice(start, start + length)
        if slot != -1:
            yield slot, rows if order is None else order[rows].long()


interpreter.GridExecutor.__call__ = _launch
if triton.__version__ < "3.1":  # this is a sixth of its time, and it never undoes it
    interpreter._patch_lang = cache(interpreter._patch_lang)
if triton.__version__ >= "3.2":  # `autotune` asks the driver how to time a kernel, as it is made
    triton.runtime.driver.set_active(SimpleNamespace(get_benchmarker=lambda: None))
# Its copies to the host and back have nothing to do here.
interpreter.GridExecutor._restore_args_dev = lambda *_: None
_builder.create_masked_load = _checked(_builder.create_masked_load, 1)
_builder.create_masked_store = _checked(_builder.create_masked_store, 2)
