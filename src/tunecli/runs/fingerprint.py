"""Fingerprints of a base model's weights. A model on the Hub needs none, since its revision is recorded."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

_SAMPLED_BYTES, _SAMPLES = 2**12, 256


def weights_fingerprints(model: str) -> dict[str, str | None]:
    return {"weights": _of_samples(Path(model)), "checksum": _of_all_bytes(Path(model))}


def has_same_weights(model: str, recorded: Mapping[str, str | None]) -> bool | None:
    """None if it can't be told. Runs of the first release recorded only the samples."""
    then = recorded.get("checksum") or recorded.get("weights")
    now = then and (_of_all_bytes if recorded.get("checksum") else _of_samples)(Path(model))
    return then == now if now else None


def _of_all_bytes(folder: Path) -> str | None:
    paths = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = xxhash.xxh3_64()  # as fast as the disk, so it costs little before the weights are loaded
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest() if paths else None


def _of_samples(folder: Path) -> str | None:
    paths = sorted(folder.glob("*.safetensors"))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLED_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:16] if paths else None
