"""What XLA's runtimes for one device and for a mesh share."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from exporter.errors import RuntimeFailure, RuntimeUnavailable

from .refinement import summary


@functools.cache
def cpu_client(threads: int | None, devices: int = 1) -> Any:
    """A client of our own, so that nothing here touches the user's JAX."""
    from jaxlib import xla_client

    before = os.environ.get("PJRT_NPROC")
    if threads:
        os.environ["PJRT_NPROC"] = str(threads)  # Read once, when the client makes its thread pools.
    try:
        return xla_client.make_cpu_client(asynchronous=devices > 1, num_devices=devices)
    finally:
        if before is not None:
            os.environ["PJRT_NPROC"] = before
        else:
            os.environ.pop("PJRT_NPROC", None)


@contextlib.contextmanager
def compilation_errors() -> Iterator[None]:
    import jax

    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "No FFI handler registered" in str(error):
            raise RuntimeUnavailable(f"XLA has no kernel for a custom call: {summary(error)}") from None
        raise RuntimeFailure(f"XLA could not compile the module: {summary(error)}") from None
