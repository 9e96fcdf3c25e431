"""Builds the kernels for this CPU's instructions, caches the library, and calls into it."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

_SOURCES = Path(__file__).parent
_OPTIONS = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]
_DIGEST_BYTES = hashlib.sha256().digest_size
_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")


@dataclass(frozen=True)
class Target:
    dtype: torch.dtype
    has_avx512: bool
    multiplier: Literal["fp32", "bf16", "amx"]  # the last two are for bf16 tensors

    @property
    def options(self) -> list[str]:
        return [
            "-mavx2",
            "-mfma",
            *(f"-m{name.replace('_', '')}" for name in _AVX512 if self.has_avx512),
            f"-DNUMBERS_{'BF16' if self.dtype == torch.bfloat16 else 'FP32'}",
            f"-DMULTIPLIER_{self.multiplier.upper()}",
        ]


def usable_instructions() -> dict[str, Any]:
    """Returns the CPU's instruction sets, less those that ATEN_CPU_CAPABILITY keeps torch from."""
    barred = {"AVX512": (), "AVX2": ("avx512", "amx")}.get(torch.backends.cpu.get_cpu_capability(), ("avx", "amx"))
    return {name: has for name, has in torch.cpu.get_capabilities().items() if not name.startswith(barred)}


def targets(dtype: torch.dtype, capabilities: Mapping[str, Any]) -> list[Target]:
    """Returns the targets that suit this CPU, the fastest first."""
    has = capabilities.get
    if sys.platform != "linux" or dtype not in (torch.float32, torch.bfloat16) or not (has("avx2") and has("fma3")):
        return []
    found = []
    if all(map(has, _AVX512)):
        # Linux lets a process use AMX only once it has asked, which `_init_amx` does.
        if dtype == torch.bfloat16 and has("amx_bf16") and torch.cpu._init_amx():
            found.append(Target(dtype, True, "amx"))
        elif dtype == torch.bfloat16 and has("avx512_bf16"):  # not beside AMX, where oneDNN's products are faster
            found.append(Target(dtype, True, "bf16"))
        found.append(Target(dtype, True, "fp32"))
    return [*found, Target(dtype, False, "fp32")]


class Unavailable(Exception):
    pass


class Library:
    def __init__(self, target: Target, cache: Path) -> None:
        self.target = target
        try:
            self._library = _load(target.options, cache)
        except OSError:  # a cache that is read-only, or from which nothing may be run
            try:
                with tempfile.TemporaryDirectory() as folder:
                    self._library = _load(target.options, Path(folder))
            except OSError as error:
                raise Unavailable(str(error)) from error
        try:
            threads = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)
        except AttributeError as error:
            raise Unavailable("this version of torch doesn't lend its threads. Upgrade torch") from error
        ctypes.c_void_p.in_dll(self._library, "run_on_threads").value = threads.value

    def call(self, name: str, *arguments: Tensor | float | bytes | ctypes.Structure) -> None:
        """Calls a kernel. An int goes as 64 bits, a float as 32, and anything else by its address."""
        getattr(self._library, name)(*map(_as_c, arguments))

    def bind(self, name: str, arguments: int) -> Any:
        """Returns a kernel that takes sizes and addresses as plain ints, which is several times quicker to call."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)((name, self._library))


def address(tensor: Tensor) -> ctypes.c_void_p:
    assert tensor.is_cpu and tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())


def _as_c(argument: Tensor | float | bytes | ctypes.Structure) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, Tensor):
        return address(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return argument if isinstance(argument, bytes) else ctypes.byref(argument)


def _load(options: list[str], cache: Path) -> ctypes.CDLL:
    sources = sorted(path for path in _SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    key = hashlib.sha256(repr([_OPTIONS, options, [path.read_bytes() for path in sources]]).encode()).hexdigest()
    built = cache / f"{key[:24]}.so"
    if not _is_whole(built):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # so that processes which race each get a whole file
            fresh = Path(folder) / built.name
            _compile([path for path in sources if path.suffix == ".cpp"], options, fresh)
            code = fresh.read_bytes()
            fresh.write_bytes(code + hashlib.sha256(code).digest())
            fresh.replace(built)
    return ctypes.CDLL(str(built))


def _is_whole(built: Path) -> bool:
    """Checks the digest at a library's end, since loading a truncated one kills the process."""
    with contextlib.suppress(FileNotFoundError):
        content = built.read_bytes()
        return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
    return False


def _compile(sources: list[Path], options: list[str], output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or [name for name in ("g++", "clang++") if shutil.which(name)][:1]
    if not compiler:
        raise Unavailable("there is no C++ compiler. Install g++ or clang++")
    if not shutil.which(compiler[0]):
        raise Unavailable(f"CXX names {compiler[0]}, which isn't installed. Correct or unset it")
    as_one = "".join(f'#include "{path.name}"\n' for path in sources)
    command = [*compiler, *_OPTIONS, *options, "-I", str(_SOURCES), "-x", "c++", "-", "-o", str(output)]
    done = subprocess.run(command, input=as_one, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line.lower())
        reason = next(errors, f"status {done.returncode}")
        raise Unavailable(f"{compiler[0]} failed ({reason}). Name another compiler in CXX")
