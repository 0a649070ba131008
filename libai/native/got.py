"""Redirect liboneflow's calls to a C function by writing its global offset table (glibc, x86-64)."""

import ctypes
import functools
import importlib.util
import os
import struct
from pathlib import Path

_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_JMPREL = 2, 5, 6, 23
_SYMBOL_BYTES = 24


def oneflow_folder() -> Path:
    """The installed `oneflow` package, found without importing it."""
    spec = importlib.util.find_spec("oneflow")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'oneflow'", name="oneflow")
    return Path(spec.origin).parent


def wheel_file(pattern: str) -> Path:
    """The file matching `pattern`, relative to the folder that holds the `oneflow` package."""
    root = oneflow_folder().parent
    for path in sorted(root.glob(pattern)):
        return path
    raise LookupError(f"this OneFlow build has no {root / pattern}")


@functools.cache
def _slots() -> dict[bytes, int]:
    """The address of the table entry of each function that liboneflow calls through its PLT."""
    # Only the extension knows where liboneflow's dependencies are. Loading it opens no port.
    ctypes.CDLL(str(wheel_file("oneflow/_oneflow_internal*.so")))
    library = ctypes.CDLL(str(wheel_file("oneflow.libs/liboneflow-*.so")), os.RTLD_NOLOAD)
    # glibc's handle points to a link_map: load address, name, dynamic section.
    base, _, entry = struct.unpack("3Q", ctypes.string_at(library._handle, 24))
    dynamic = {}
    while True:
        tag, value = struct.unpack("qQ", ctypes.string_at(entry, 16))
        if tag == 0:
            break
        dynamic[tag] = value
        entry += 16
    slots = {}
    relocations = ctypes.string_at(dynamic[_DT_JMPREL], dynamic[_DT_PLTRELSZ])
    for offset, info, _ in struct.iter_unpack("QQq", relocations):
        name = ctypes.c_uint32.from_address(dynamic[_DT_SYMTAB] + _SYMBOL_BYTES * (info >> 32)).value
        slots[ctypes.string_at(dynamic[_DT_STRTAB] + name)] = base + offset
    return slots


def rebind(symbol: bytes, address: int) -> None:
    """Make liboneflow, and nothing else in the process, call `address` in place of `symbol`.

    Works before and after `import oneflow`. The caller keeps the code at `address` alive.
    Raises LookupError if this OneFlow build does not call `symbol` through its table.
    """
    if symbol not in _slots():
        raise LookupError(f"liboneflow does not import {symbol.decode()}")
    ctypes.c_uint64.from_address(_slots()[symbol]).value = address
