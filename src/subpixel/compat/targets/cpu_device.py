"""``subpixel run --device cpu``: whatever a program asks of CUDA happens on the CPU, until the process ends.

Installed packages see no GPU, and take their own CPU paths. The program's code, which may insist, sees one.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from subpixel.compat.hooks.errors import Function
from subpixel.compat.hooks.stand_ins import StandIn

_TENSOR_TYPES = "Float Double Half BFloat16 Byte Char Short Int Long Bool"
_WITHOUT_EFFECT = (
    "init synchronize set_device set_stream empty_cache ipc_collect set_per_process_memory_fraction "
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached set_rng_state "
    "set_rng_state_all"
)
_ZERO = (
    "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached "
    "max_memory_cached utilization"
)


def _on_cpu(device: object) -> object:
    """Return "cpu" for a CUDA device, its name or its number, and anything else as it is."""
    is_named = isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "cuda"
    return "cpu" if is_named or type(device) is int else device


def _cpu_type(kind: object) -> object:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


class _OnCpu(TorchFunctionMode):
    """Rewrites the devices among the arguments of PyTorch's functions, in the thread that enters it."""

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:  # fmt: skip
        options = dict(kwargs or {})
        if "device" in options:
            options["device"] = _on_cpu(options["device"])
        if options.get("pin_memory"):
            options["pin_memory"] = False
        if func is torch.device:
            if _on_cpu(args[0] if args else options.get("type")) == "cpu":
                return func("cpu")
        elif func is Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        elif func is Tensor.type:
            args = [_cpu_type(each) for each in args]
        return func(*args, **options)


def _in_mode(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        with _OnCpu():
            return function(*args, **kwargs)

    return run


class Event:
    """A CUDA event that reads the host's clock."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event.seconds - self.seconds) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self, *others: object) -> None:
        """Return at once, since work on the CPU is never pending."""

    wait = synchronize


class Stream(contextlib.nullcontext[None]):
    """A CUDA stream on which all work is done at once."""

    cuda_stream = 0
    query = Event.query
    synchronize = wait_stream = wait_event = Event.synchronize

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type(torch.default_generator))

    def __call__(cls, device: object = "cpu") -> object:
        return type(torch.default_generator)(_on_cpu(device))  # type: ignore[arg-type]


def _is_asked_by_program() -> bool:
    """Say whether the caller's caller is neither an installed package nor subpixel."""
    names = sys._getframe(2).f_globals
    is_installed = {"site-packages", "dist-packages"} & set(PurePath(names.get("__file__") or "").parts)
    return not is_installed and str(names.get("__name__")).partition(".")[0] not in ("torch", "subpixel")


def _is_cuda(tensor: Tensor) -> bool:
    """Say yes to a file that holds a stand-in, where the question guards a call of that."""
    names = sys._getframe(1).f_globals
    if str(names.get("__name__")).partition(".")[0] in ("torch", "subpixel", "mmcv"):
        return False
    return tensor.is_cpu and StandIn in map(type, list(names.values()))


def _returning(value: object) -> Function:
    return lambda *args, **kwargs: value


def _adjust(owner: object, name: str, **changes: Function) -> None:
    """Wrap a function. Each change is given the call's arguments by name, and returns its parameter's."""
    function = getattr(owner, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def adjusted(*args: object, **kwargs: object) -> object:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        given.update({each: change(given) for each, change in changes.items() if each in given})
        return function(*call.args, **call.kwargs)

    setattr(owner, name, adjusted)


def edit(module: ModuleType) -> None:
    """Change PyTorch, which has just been imported."""
    _enter_mode()
    _replace_methods()
    _replace_cuda_functions()
    _adjust_arguments()
    torch.serialization.register_package(  # before PyTorch's own entries, the first of which has priority 10
        1, _returning(None), lambda storage, location: storage if _on_cpu(location) == "cpu" else None
    )
    vars(torch)["Generator"] = _AnyGenerator("Generator", (torch.Generator,), {"__module__": "torch"})
    vars(torch.nn.parallel)["data_parallel"] = _data_parallel


def _enter_mode() -> None:
    """Enter the mode here, in later threads, and in backward passes, for which PyTorch leaves it."""
    _OnCpu().__enter__()
    start = threading.Thread.start

    def start_in_mode(thread: threading.Thread) -> None:
        run = thread.run

        def run_once() -> None:
            del vars(thread)["run"]  # which would hold the thread in a cycle
            _in_mode(run)()

        vars(thread)["run"] = run_once
        start(thread)

    threading.Thread.start = start_in_mode  # type: ignore[method-assign, assignment]
    if engine := vars(torch.autograd).get("_engine_run_backward"):
        vars(torch.autograd)["_engine_run_backward"] = _in_mode(engine)


def _replace_methods() -> None:
    def cuda(
        tensor: Tensor, device: object = None, non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:  # fmt: skip
        return tensor.to("cpu", memory_format=memory_format)  # type: ignore[call-overload]

    for owner, name, value in (
        (Tensor, "cuda", cuda),
        (Tensor, "is_cuda", property(_is_cuda)),
        (Tensor, "pin_memory", lambda tensor, device=None: tensor),
        (Tensor, "record_stream", _returning(None)),
        (torch.UntypedStorage, "cuda", lambda storage, *args, **kwargs: storage),
        (torch.TypedStorage, "cuda", lambda storage, *args, **kwargs: storage),
    ):
        setattr(owner, name, value)


def _replace_cuda_functions() -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    properties = SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=memory, multi_processor_count=os.cpu_count()
    )
    answers = dict.fromkeys(_WITHOUT_EFFECT.split()) | dict.fromkeys(_ZERO.split(), 0)
    answers |= {"get_device_name": "CPU", "get_device_capability": (8, 0), "mem_get_info": (memory, memory)}
    answers |= {"get_device_properties": properties, "is_bf16_supported": True, "memory_summary": ""}
    answers |= {"current_stream": Stream(), "default_stream": Stream(), "is_current_stream_capturing": False}
    answers |= dict.fromkeys(("device", "device_of", "stream"), contextlib.nullcontext())
    cuda = vars(torch.cuda)
    cuda.update({name: _returning(value) for name, value in answers.items()}, Event=Event, Stream=Stream)
    cuda.update({f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES.split()})
    cuda.update(
        is_available=lambda: _is_asked_by_program(),
        device_count=lambda: int(_is_asked_by_program()),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        get_rng_state_all=lambda: [torch.get_rng_state()],
    )
    vars(torch.cuda.nvtx).update({name: _returning(0) for name in ("range_push", "range_pop", "mark")})
    if hasattr(torch, "accelerator"):
        vars(torch.accelerator).update(is_available=_returning(False), synchronize=_returning(None))


def _adjust_arguments() -> None:
    """Turn off CUDA's mixed precision and pinning, and have the distributed classes use the CPU."""

    def unless_cuda(given: Mapping[str, object]) -> object:
        return given["enabled"] and not str(given.get("device_type", given.get("device"))).startswith("cuda")

    _adjust(torch.autocast, "__init__", enabled=unless_cuda)
    _adjust(torch.amp.GradScaler, "__init__", enabled=unless_cuda)
    _adjust(torch.utils.data.DataLoader, "__init__", pin_memory=_returning(False))
    _adjust(torch, "set_default_tensor_type", t=lambda given: _cpu_type(given["t"]))
    _adjust(torch.jit, "load", map_location=lambda given: _on_cpu(given["map_location"] or "cpu"))
    if torch.distributed.is_available():
        nothing, parallel = _returning(None), torch.nn.parallel.DistributedDataParallel
        _adjust(torch.distributed, "init_process_group", backend=_returning("gloo"), device_id=nothing)
        _adjust(torch.distributed, "barrier", device_ids=nothing)
        _adjust(parallel, "__init__", device_ids=nothing, output_device=nothing)


def _data_parallel(
    module: Function, inputs: object, device_ids: object = None, output_device: object = None, dim: int = 0,
    module_kwargs: Mapping[str, object] | None = None,
) -> object:  # fmt: skip
    return module(*(inputs if isinstance(inputs, tuple) else [inputs]), **(module_kwargs or {}))
