"""Keep XLA's threads out of an interpreter that is shutting down.

JAX returns before it computes, so a script may end with calls still queued. Python stops any thread that
enters it after that, and XLA would wait for that thread for ever. So XLA calls a few native instructions,
which pass a call on to Python only while the gate is open, and count the calls that are inside.
"""

import atexit
import ctypes
import os
import time
from typing import Any

from subpixel.cpu import native

_SOURCE = """
@inside = global i64 0
@closed = global i64 0

define i64 @entry(i64** %frame) {{
  atomicrmw add i64* @inside, i64 1 seq_cst
  %closed = load atomic i64, i64* @closed seq_cst, align 8
  switch i64 %closed, label %done [i64 0, label %open i64 1, label %refuse]
open:
  %handler = inttoptr i64 {handler} to i64 (i64**)*
  %outcome = call i64 %handler(i64** %frame)
  atomicrmw sub i64* @inside, i64 1 seq_cst
  ret i64 %outcome
refuse:
  atomicrmw sub i64* @inside, i64 1 seq_cst
  %api.field = getelementptr i64*, i64** %frame, i64 {api}
  %api = load i64*, i64** %api.field
  %create.field = getelementptr i64, i64* %api, i64 {create_error}
  %create.address = load i64, i64* %create.field
  %create = inttoptr i64 %create.address to i64 (i64)*
  %error = call i64 %create(i64 {error})
  ret i64 %error
done:
  atomicrmw sub i64* @inside, i64 1 seq_cst
  ret i64 0
}}
"""
_REFUSE, _SKIP = 1, 2


def before(handler: Any, error: ctypes.Structure, api: int, create_error: int, devices: int) -> int:
    """Return the address of a function that calls ``handler`` until exit, and then returns ``error``.

    ``api`` and ``create_error`` are the offsets of those fields in XLA's call frame and in its API. With
    several ``devices`` a late call is skipped instead: one that failed would leave the others waiting for it.
    """
    engine = native.assembled(
        _SOURCE.format(
            handler=ctypes.cast(handler, ctypes.c_void_p).value,
            error=ctypes.addressof(error),
            api=api // 8,
            create_error=create_error // 8,
        )
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, error)))  # They must outlive every module.
    atexit.register(id, _Closer(engine, _SKIP if devices > 1 else _REFUSE))
    return engine.get_function_address("entry")


class _Closer:
    """Closes the gate when ``atexit`` frees it, which is after the exit functions, as those may compute."""

    def __init__(self, engine: Any, state: int) -> None:
        self._inside, self._closed = (
            ctypes.c_int64.from_address(engine.get_global_value_address(name))
            for name in ("inside", "closed")
        )
        self._state, self._process = state, os.getpid()

    def __del__(self) -> None:
        if self._process != os.getpid():  # A forked child has the count, but not the threads.
            return
        self._closed.value = self._state
        time.sleep(0.001)  # Every core has then seen that.
        while self._inside.value:
            time.sleep(0.001)
