"""Compiles the kernels. A wheel's build runs this file by itself, so it imports only the standard library."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

SOURCES = Path(__file__).parent
PREBUILT = SOURCES / "prebuilt"  # in a wheel
_OPTIONS = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions"]
_OPTIONS += ["-fno-strict-aliasing", "-shared", "-fPIC", "-s", "-Wl,--as-needed", "-mavx2", "-mfma"]
_DIGEST_BYTES = hashlib.sha256().digest_size
AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")


class Unavailable(Exception):
    pass


class Target(NamedTuple):
    numbers: Literal["fp32", "bf16"]
    has_avx512: bool
    multiplier: Literal["fp32", "bf16", "amx"]  # the last two are for bf16 numbers
    has_vnni: bool = False

    @property
    def options(self) -> list[str]:
        return [
            *(f"-m{name.replace('_', '')}" for name in AVX512 if self.has_avx512),
            f"-DNUMBERS_{self.numbers.upper()}",
            f"-DMULTIPLIER_{self.multiplier.upper()}",
            *["-DVNNI"] * self.has_vnni,
        ]


# The fastest first. A CPU that multiplies in bf16 has VNNI, and one that doesn't runs int8 on fp32 numbers.
TARGETS = (
    Target("bf16", True, "amx", True),
    Target("bf16", True, "bf16", True),
    Target("bf16", True, "fp32"),
    Target("bf16", False, "fp32"),
    Target("fp32", True, "fp32", True),
    Target("fp32", True, "fp32"),
    Target("fp32", False, "fp32", True),
    Target("fp32", False, "fp32"),
)


def file_name(target: Target) -> str:
    """Returns a name that changes with the options and the sources, so that no stale library is loaded."""
    parts = [_OPTIONS, target.options, [path.read_bytes() for path in _sources(".cpp", ".h")]]
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:24]}.so"


def is_whole(built: Path) -> bool:
    """Checks the digest at a library's end, since loading a truncated one kills the process."""
    content = built.read_bytes() if built.is_file() else b""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def build(target: Target, folder: Path) -> Path:
    """Returns the target's library in this folder, where it is compiled unless it is there."""
    built = folder / file_name(target)
    if not is_whole(built):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that processes which race each get a whole file
            _compile(target, fresh := Path(scratch) / built.name)
            code = fresh.read_bytes()
            fresh.write_bytes(code + hashlib.sha256(code).digest())
            fresh.replace(built)
    return built


def _sources(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCES.iterdir() if path.suffix in suffixes)


def _compile(target: Target, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or [name for name in ("g++", "clang++") if shutil.which(name)][:1]
    if not compiler:
        raise Unavailable("there is no C++ compiler. Install g++ or clang++, or install tunecli from a wheel")
    if not shutil.which(compiler[0]):
        raise Unavailable(f"CXX names {compiler[0]}, which isn't installed. Correct or unset it")
    as_one = "".join(f'#include "{path.name}"\n' for path in _sources(".cpp"))
    command = [*compiler, *_OPTIONS, *target.options, "-I", str(SOURCES), "-x", "c++", "-", "-o", str(output)]
    done = subprocess.run(command, input=as_one, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line.lower())
        reason = next(errors, f"status {done.returncode}")
        raise Unavailable(f"{compiler[0]} failed ({reason}). Name another compiler in CXX")
