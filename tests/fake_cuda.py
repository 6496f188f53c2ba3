"""Two fake GPUs, so that the CUDA path runs on any computer.

Their tensors report a CUDA device and store their values on the host. As on a real GPU, it is an
error to mix devices, to synchronize during a graph capture, to capture on another GPU's stream, or
to free a graph during a capture. A graph replays its recorded operations on the same tensors, and
runs no Python code of the captured function.

Not simulated: autocast, Triton, NCCL and asynchronous execution.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

aten = torch.ops.aten
COPY_OPS = {aten._to_copy, aten.copy_, aten.to}
INDEX_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MATMUL_OPS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
SYNCHRONIZING_OPS = {
    *(aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero),
    *(aten.masked_select, aten.bincount, aten._unique2, aten._linalg_check_errors),
}


class FakeDriver:
    """The state of the fake GPUs. Tests may read it, and set `memory` and `has_kernels`."""

    active = None

    def __init__(self):
        self.generators = [torch.Generator(), torch.Generator()]
        self.memory, self.has_kernels = 2**34, True
        self.current_index = self.last_index = self.sync_mode = 0
        self.recorded_ops = None  # while a graph is being captured
        self.first_capture_stream = None
        self.generator_is_capturing = self.capture_is_invalid = False
        self.replay_count = 0

    def dispatch_op(self, op, args, kwargs):
        tensors = list_tensors([*args, *kwargs.values()])
        on_gpu = [x for x in tensors if isinstance(x, FakeCudaTensor)]
        target = kwargs.get("device")
        to_gpu = bool(on_gpu) if target is None else target.type != "cpu"
        if not on_gpu and not to_gpu:
            if self.recorded_ops is not None and is_random(op):
                raise AssertionError(f"a replay would not repeat the CPU's {op}")
            return op(*args, **kwargs)

        self.check_op(op, args, kwargs, tensors, to_gpu)
        index = on_gpu[0].index if on_gpu else self.last_index
        if target is not None and target.type == "cuda":
            index = self.current_index if target.index is None else target.index
        self.last_index = index
        host_args = map_tensors(get_host_tensor, args)
        host_kwargs = {name: map_tensors(get_host_tensor, x) for name, x in kwargs.items()}
        if target is not None:
            host_kwargs["device"] = torch.device("cpu")
        is_inplace_view = torch.Tag.inplace_view in op.tags
        is_mutation = op._schema.is_mutable and not is_inplace_view
        # A capture records writes without making them.
        result = None
        if self.recorded_ops is None or not is_mutation:
            result = self.execute_op(op, host_args, host_kwargs, index)
        if self.recorded_ops is not None and not (op.is_view or is_inplace_view):
            self.recorded_ops.append(
                (op, host_args, host_kwargs, index, None if is_mutation else result)
            )
        if is_mutation:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        if is_inplace_view:
            return return_and_correct_aliasing(op, args, kwargs, FakeCudaTensor(result, index))
        if not to_gpu:
            return result
        return map_tensors(lambda x: FakeCudaTensor(x, index), result)

    def check_op(self, op, args, kwargs, tensors, to_gpu):
        packet, on_host = (
            op.overloadpacket,
            [x for x in tensors if not isinstance(x, FakeCudaTensor)],
        )
        indices = {x.index for x in tensors if isinstance(x, FakeCudaTensor)}
        is_indexing = packet in INDEX_OPS and isinstance(args[0], FakeCudaTensor)
        if packet is aten._has_compatible_shallow_copy_type:
            return
        if packet not in COPY_OPS:
            if not self.has_kernels:
                raise RuntimeError("CUDA error: no kernel image is available for execution")
            if len(indices) > 1 or (any(x.ndim for x in on_host) and not is_indexing):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator, in {op}")
        if is_random(op) and self.generator_is_capturing and self.recorded_ops is None:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        crosses_devices = (packet in COPY_OPS or is_indexing) and (on_host or not to_gpu)
        has_mask_index = is_indexing and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if crosses_devices or has_mask_index or packet in SYNCHRONIZING_OPS:
            if self.sync_mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            if self.recorded_ops is not None:
                self.capture_is_invalid = True
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def execute_op(self, op, args, kwargs, index):
        if op.overloadpacket in MATMUL_OPS and args[0].itemsize == 2:
            # Accumulate in float32, as a GPU does. On most CPUs it is also much faster.
            float32_args = map_tensors(torch.Tensor.float, args)
            return map_tensors(lambda x: x.to(args[0].dtype), op(*float32_args, **kwargs))
        if not is_random(op):
            return op(*args, **kwargs)
        generator = self.generators[index]
        with torch.random.fork_rng([]):
            torch.set_rng_state(generator.get_state())
            result = op(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return result

    @contextlib.contextmanager
    def device(self, device):
        previous_index, index = self.current_index, getattr(device, "index", device)
        self.current_index = previous_index if index is None else index
        try:
            yield
        finally:
            self.current_index = previous_index

    def new_stream(self):
        return SimpleNamespace(index=self.current_index, wait_stream=lambda other: None)

    @contextlib.contextmanager
    def capture(self, graph, stream=None, capture_error_mode=None):
        self.first_capture_stream = self.first_capture_stream or self.new_stream()
        if (stream or self.first_capture_stream).index != self.current_index:
            raise AssertionError("the capture's stream belongs to another GPU")
        self.recorded_ops, self.generator_is_capturing, self.capture_is_invalid = [], True, False
        try:
            yield
        finally:
            graph.recorded_ops, self.recorded_ops = self.recorded_ops, None
            if self.capture_is_invalid:
                raise RuntimeError("CUDA error: operation failed due to a previous error")
            self.generator_is_capturing = False


def list_tensors(values):
    """With `map_tensors`, replaces torch's pytree functions, which would triple a test's time."""
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += list_tensors(value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
    return tensors


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def get_host_tensor(tensor):
    return tensor.host if isinstance(tensor, FakeCudaTensor) else tensor


@functools.cache
def is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


class FakeCudaTensor(torch.Tensor):
    """A meta tensor at the C++ level, since autograd would query the driver for a CUDA one.

    A tensor that C++ creates on the same device has no index, so it gets `last_index`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_meta = True, False

    def __new__(cls, host, index):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="meta"
        )
        wrapper.host, wrapper.index = host, index
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return FakeDriver.active.dispatch_op(op, args, kwargs or {})

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"FakeCudaTensor({self.host!r})"


class FakeGraph:
    def replay(self):
        FakeDriver.active.replay_count += 1
        with torch.no_grad(), _disable_current_modes():
            for op, args, kwargs, index, outputs in self.recorded_ops:
                results = FakeDriver.active.execute_op(op, args, kwargs, index)
                for output, result in zip(list_tensors([outputs]), list_tensors([results])):
                    output.copy_(result)

    def __del__(self):
        if FakeDriver.active and FakeDriver.active.recorded_ops is not None:
            FakeDriver.active.capture_is_invalid = True


class FactoryDispatchMode(TorchDispatchMode):
    """Intercepts factory functions, which create a CUDA tensor without taking one."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return FakeDriver.active.dispatch_op(op, args, kwargs or {})


@contextlib.contextmanager
def fake_cuda():
    driver = FakeDriver()
    cuda = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: len(driver.generators),
        "get_device_name": lambda device=None: "a fake GPU",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=driver.memory),
        "current_device": lambda: driver.current_index,
        "device": driver.device,
        "synchronize": lambda device=None: None,
        "Stream": driver.new_stream,
        "current_stream": driver.new_stream,
        "stream": lambda stream: driver.device(stream),
        "get_sync_debug_mode": lambda: driver.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(driver, "sync_mode", mode),
        "CUDAGraph": FakeGraph,
        "graph": driver.capture,
        "default_generators": driver.generators,
        "manual_seed_all": lambda seed: [
            generator.manual_seed(seed) for generator in driver.generators
        ],
        "get_rng_state": lambda index=0: driver.generators[index].get_state(),
        "set_rng_state": lambda state, index=0: driver.generators[index].set_state(state),
    }
    torch._C._ensureCUDADeviceGuardSet()
    with contextlib.ExitStack() as stack:
        for set_flag in (
            torch._C._set_only_lift_cpu_tensors,  # torch.tensor(device=) is then dispatched
            torch.__future__.set_overwrite_module_params_on_conversion,
        ):
            set_flag(True)
            stack.callback(set_flag, False)
        stack.enter_context(mock.patch.object(FakeDriver, "active", driver))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(FactoryDispatchMode())
        yield driver
