"""The CUDA driver's C interface, on an sm_90 GPU or on the emulator dressed as one."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

LIBRARY = ctypes.CDLL("libcuda.so.1")
Argument = object


def status(function: str, *arguments: Argument) -> str:
    """Calls the driver, and returns the name of its answer. Integers are passed in 64 bits."""
    wide = [c_size_t(value) if isinstance(value, int) else value for value in arguments]
    name = c_char_p()
    LIBRARY.cuGetErrorName(getattr(LIBRARY, function)(*wide), byref(name))
    return (name.value or b"?").decode().removeprefix("CUDA_").removeprefix("ERROR_")


def call(function: str, *arguments: Argument) -> None:
    if (answer := status(function, *arguments)) != "SUCCESS":
        raise RuntimeError(f"{function}: {answer}")


def create(function: str, *arguments: Argument) -> int:
    """The handle or number that a call returns through its first argument."""
    result = c_size_t()
    call(function, byref(result), *arguments)
    return result.value


def query(function: str, *arguments: Argument) -> str:
    """Like `create`, as text, with the error's name for a failure."""
    result = c_size_t()
    answer = status(function, byref(result), *arguments)
    return str(result.value) if answer == "SUCCESS" else answer


def launch(
    kernel: int, stream: int, blocks: int = 1, threads: int = 32, shared_bytes: int = 0
) -> str:
    """Launches with a null pointer, on which every kernel of kernels.cu leaves memory alone."""
    null = c_void_p()
    arguments = (c_void_p * 1)(ctypes.addressof(null))
    shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
    return status("cuLaunchKernel", kernel, *shape, stream, arguments, 0)


def compile_cubin(arch: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        cubin, source = Path(folder, "kernels.cubin"), Path(__file__).with_name("kernels.cu")
        flags = ["--cubin", "-lineinfo", f"-arch=sm_{arch}"]
        subprocess.run(["nvcc", *flags, "-o", cubin, source], check=True)
        return cubin.read_bytes()


class Observer(ctypes.Structure):
    _fields_ = (("notify", c_void_p), ("state", c_void_p))


IGNORE_CALLS: Callable[..., None] = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda *_: None)


def open_device() -> int:
    """Makes the device's context current, and returns its ordinal."""
    call("cuInit", 0)
    ordinal = 0
    if hasattr(LIBRARY, "cuEmulatorAddDevice"):
        observer = Observer(ctypes.cast(IGNORE_CALLS, c_void_p), None)  # type: ignore[arg-type]
        ordinal = LIBRARY.cuEmulatorAddDevice(9, 0, c_int(13000), c_size_t(80 << 30), observer)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", ordinal))
    return ordinal
