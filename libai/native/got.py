"""Redirect liboneflow's calls to a C function by writing its global offset table (glibc, x86-64)."""

import ctypes
import functools
import importlib.util
import os
import struct
from pathlib import Path

_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_JMPREL = 2, 5, 6, 10, 23
LIBONEFLOW, EXTENSION = "oneflow.libs/liboneflow-*.so", "oneflow/_oneflow_internal*.so"
_WORDS_PER_SYMBOL = 6  # the first is where its name starts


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
def _slot(symbol: bytes, caller: str) -> int:
    """The address of the table entry through which `caller` calls `symbol`."""
    # Only the extension knows where liboneflow's dependencies are. Loading it opens no port.
    ctypes.CDLL(str(wheel_file(EXTENSION)))
    library = ctypes.CDLL(str(wheel_file(caller)), os.RTLD_NOLOAD)
    # glibc's handle points to a link_map: load address, name, dynamic section.
    base, _, entry = struct.unpack("3Q", ctypes.string_at(library._handle, 24))
    dynamic = {}
    while True:
        tag, value = struct.unpack("qQ", ctypes.string_at(entry, 16))
        if tag == 0:
            break
        dynamic[tag] = value
        entry += 16
    # A name may be stored as the tail of a longer one, so any match can be the one in use.
    names = ctypes.string_at(dynamic[_DT_STRTAB], dynamic[_DT_STRSZ])
    starts, start = set(), -1
    while (start := names.find(symbol + b"\0", start + 1)) >= 0:
        starts.add(start)
    symbols = ctypes.cast(dynamic[_DT_SYMTAB], ctypes.POINTER(ctypes.c_uint32))
    relocations = ctypes.string_at(dynamic[_DT_JMPREL], dynamic[_DT_PLTRELSZ])
    for offset, info, _ in struct.iter_unpack("QQq", relocations):
        if symbols[_WORDS_PER_SYMBOL * (info >> 32)] in starts:
            return base + offset
    raise LookupError(f"liboneflow does not call {symbol.decode()} through its table")


def rebind(symbol: bytes, address: int, caller: str = LIBONEFLOW) -> int:
    """Make that library, and nothing else in the process, call `address` in place of `symbol`.

    Returns the address that it called before. Works before and after `import oneflow`. The caller keeps
    the code at `address` alive. Raises LookupError if this build does not call `symbol` through its table.
    """
    entry = ctypes.c_uint64.from_address(_slot(symbol, caller))
    before, entry.value = entry.value, address
    return before
