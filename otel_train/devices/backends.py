"""Asks each torch backend only what is safe to ask. Nothing here imports or initialises one."""

import os
import platform
import re
import resource
import sys
from pathlib import Path
from typing import Any

from otel_train import names
from otel_train.record.spans import Attributes

CPU = "cpu"
# Backends that say whether they are in use. MPS and XLA do not, so only a model shows them.
_DETECTABLE = ("cuda", "xpu", "npu", "hpu")


def module_of(kind: str) -> Any:
    """Return torch's module for this backend, or None unless the user's program has brought the backend up."""
    torch = sys.modules.get("torch")
    module = getattr(torch, kind, None) if kind != CPU else None
    if module is None or not hasattr(module, "synchronize"):
        return None
    return module if getattr(module, "is_initialized", lambda: True)() else None


def is_known(kind: str) -> bool:
    torch = sys.modules.get("torch")
    return kind in (CPU, "xla") or torch is None or hasattr(getattr(torch, kind, None), "synchronize")


def in_use() -> str:
    """Return the first accelerator backend that the program has initialised, or else the CPU."""
    torch = sys.modules.get("torch")
    plugin = getattr(getattr(torch, "_C", None), "_get_privateuse1_backend_name", str)()
    return next((kind for kind in (*_DETECTABLE, plugin) if module_of(kind)), CPU)


def safest_timing(kind: str, module: Any, wanted: str) -> str:
    """Return the `wanted` kind of timing, or the nearest that this backend can do without harm."""
    if module is None or is_lazy(kind):
        return "host"
    # MPS's elapsed_time waits for the whole stream, and can hang or raise.
    has_events = kind != "mps" and hasattr(getattr(module, "Event", None), "elapsed_time")
    return "sync" if wanted == "events" and not has_events else wanted


def is_lazy(kind: str) -> bool:
    """Return whether an event, a sync or a copy would cut the graph that the user's program is building."""
    if kind != "hpu":
        return kind == "xla"
    ask = getattr(sys.modules.get("habana_frameworks.torch.utils.internal"), "is_lazy", None)
    return bool(ask()) if ask else os.environ.get("PT_HPU_LAZY_MODE") != "0"


def name_of(kind: str, module: Any, index: int | None) -> str:
    if kind == CPU:
        return _processor()
    if kind == "mps":
        return str(getattr(sys.modules["torch"].backends.mps, "get_name", lambda: kind)())
    if not hasattr(module, "get_device_name"):
        return kind
    return str(module.get_device_name() if index is None else module.get_device_name(index))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def properties_of(module: Any, index: int | None) -> tuple[int | None, int | None, str | None]:
    """Return the device's number of compute units, its bytes of memory and its UUID, each None if unknown."""
    if not hasattr(module, "get_device_properties"):
        return None, None, None
    properties = module.get_device_properties(index)
    units = getattr(properties, "multi_processor_count", None) or getattr(properties, "max_compute_units", None)
    return units, getattr(properties, "total_memory", None), str(getattr(properties, "uuid", "")) or None


def memory(kind: str, module: Any, index: int | None) -> Attributes:
    """Return the bytes allocated now, and the peak since the user last reset it. We never reset it."""
    if kind == CPU:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {names.MEMORY_PEAK: peak}
    if kind == "mps":
        return {names.MEMORY_ALLOCATED: module.current_allocated_memory()}
    if hasattr(module, "memory_stats_as_nested_dict"):  # memory_allocated() flattens every statistic, on each call.
        return _from_statistics(module, index)
    if not hasattr(module, "max_memory_allocated"):
        return {}
    return {names.MEMORY_ALLOCATED: module.memory_allocated(), names.MEMORY_PEAK: module.max_memory_allocated()}


def _from_statistics(module: Any, index: int | None) -> Attributes:
    statistics = module.memory_stats_as_nested_dict(index)
    allocated, reserved = (statistics.get(key, {}).get("all", {}) for key in ("allocated_bytes", "reserved_bytes"))
    found = {
        names.MEMORY_ALLOCATED: allocated.get("current"),
        names.MEMORY_PEAK: allocated.get("peak"),
        names.MEMORY_RESERVED: reserved.get("current"),
        names.ALLOCATION_RETRIES: statistics.get("num_alloc_retries"),
        names.ALLOCATION_ERRORS: statistics.get("num_ooms") or None,
    }
    if allocated and reserved and vllm_may_sleep() and hasattr(module, "mem_get_info"):
        # Torch goes on counting what a sleeping engine has given back, so only the driver knows. It keeps no peak.
        free, total = module.mem_get_info(index)
        found |= {key: min(found[key], total - free) for key in (names.MEMORY_ALLOCATED, names.MEMORY_RESERVED)}
        del found[names.MEMORY_PEAK]
    return found


def vllm_may_sleep() -> bool:
    """Return whether a vLLM engine in this process has the allocator by which it frees its memory behind torch."""
    allocator = getattr(sys.modules.get("vllm.device_allocator.cumem"), "CuMemAllocator", None)
    return getattr(allocator, "instance", None) is not None


def matmul_dtype(kind: str, dtype: Any, *, convolves: bool = False) -> str:
    """Return the format in which weights of this dtype are multiplied at this moment."""
    torch = sys.modules["torch"]
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    if dtype == torch.float32 and kind == "cuda":
        matmul = torch.backends.cuda.matmul
        if convolves:  # cuDNN has a setting of its own, which is TF32 by default.
            matmul = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
        # Once a program has set fp32_precision, reading the older flag raises.
        if matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32:
            return "tf32"
    return str(dtype).removeprefix("torch.")
