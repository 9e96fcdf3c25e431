"""The folder of wheels that lets gpu-check run on an image with torch and transformers, and no network."""

import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.metadata import Distribution, PathDistribution, distributions
from pathlib import Path
from zipfile import Path as ZipPath
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
# These would bring torch, NumPy or Arrow, so they are fetched without what they require.
ALONE = ["accelerate", "bitsandbytes", "datasets", "liger-kernel", "peft", "trl"]
WHOLE = ["chardet", "psutil", "pydantic", "xopen", "xxhash"]
WHOLE += ["hypothesis", "pytest", "pytest-xdist", "dill", "multiprocess"]  # the last two are for datasets


def prepare(folder: Path, python: str, machine: str, cuda: int | None) -> None:
    """Downloads for Linux with that Python. `cuda` is the major version whose bitsandbytes kernels are kept."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]  # up to Ubuntu 20.04's glibc
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", str(folder)]
    pip += ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    subprocess.run([*pip, "--no-deps", *ALONE], check=True)
    bounds = [each for _, wheel in _wheels(folder) for each in _required(wheel.requires or ()) if each.name in WHOLE]
    subprocess.run([*pip, *WHOLE, *map(str, bounds)], check=True)
    if cuda:
        keep_kernels(next(folder.glob("bitsandbytes-*.whl")), cuda)


def keep_kernels(wheel: Path, cuda: int) -> None:
    """Drops bitsandbytes' libraries for other makers and other CUDAs, which are most of its size."""
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        with ZipFile(wheel) as whole, ZipFile(slim := Path(folder, wheel.name), "w") as kept:
            if not any(f"libbitsandbytes_cuda{cuda}" in name for name in whole.namelist()):
                sys.exit(f"{wheel.name} has no kernels for CUDA {cuda}.")
            for entry in whole.infolist():
                if not re.search(rf"libbitsandbytes_(?!cpu|cuda{cuda})", entry.filename):
                    kept.writestr(entry, whole.read(entry))
        slim.replace(wheel)


def unpack(folder: Path, site: Path) -> list[str]:
    """Unpacks into `site` the wheels that this Python lacks, or has in a version that won't do, and names them."""
    wanted = _required(tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]["dependencies"])
    waiting, unpacked = dict(_wheels(folder)), []
    while needed := [path for path, wheel in waiting.items() if not _is_installed(wheel.name, wanted)]:
        for path in needed:
            wheel = waiting.pop(path)
            wanted += _required(wheel.requires or ())
            unpacked.append(f"{wheel.name} {wheel.version}")
            with ZipFile(path) as archive:  # an image need not have pip
                archive.extractall(site)
    return unpacked


def _wheels(folder: Path) -> Iterable[tuple[Path, Distribution]]:
    for path in sorted(folder.glob("*.whl")):
        yield path, PathDistribution(next(each for each in ZipPath(path).iterdir() if each.name.endswith(".dist-info")))


def _required(lines: Iterable[str]) -> list[Requirement]:
    return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": ""})]


def _is_installed(name: str, wanted: list[Requirement]) -> bool:
    found = next(iter(distributions(name=name)), None)
    bounds = (each.specifier for each in wanted if canonicalize_name(each.name) == canonicalize_name(name))
    return found is not None and all(each.contains(found.version, prereleases=True) for each in bounds)
