"""Opens and augments pictures, and encodes them as placeholder tokens."""

import hashlib
import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps, UnidentifiedImageError

from tunecli.data.examples import Picture, TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.data.rows import BadRow
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import TunecliError, first_line

_CROP_AREA, _CROP_ASPECT = (0.5, 1.0), 4 / 3
_COLOUR_FACTORS = (0.7, 1.3)


class PictureEncoder(RowEncoder):
    def __init__(self, patches: int) -> None:
        self._patches = patches

    def fingerprint(self) -> str:
        return f"{self._patches} patches"

    def passage(self, path: str) -> Passage:
        open_picture(path)  # all of it, since a file that is cut short has a sound header
        return Passage(path, [(0, len(path))])

    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        return [self._picture(passage.text) for passage in passages]

    def decode(self, sequence: TokenSequence) -> str:
        assert isinstance(sequence, Picture)
        return sequence.path

    def _picture(self, path: str) -> Picture:
        digest = np.frombuffer(hashlib.sha256(Path(path).read_bytes()).digest(), "<u2").astype(np.int32)
        return Picture(np.resize(digest, self._patches), np.ones(self._patches, np.bool_), path=path)


def read_picture(path: str) -> bytes:
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe may never end
            raise ValueError("it is not a file")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def open_picture(path: str, content: bytes | None = None) -> Image.Image:
    """Opens a picture upright and in RGB, on white where it is transparent. `content` is its file's, if at hand."""
    try:
        with Image.open(path if content is None else io.BytesIO(content)) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip at 255
            values = np.asarray(image)
            image = Image.fromarray((values >> (8 if values.max() > 255 else 0)).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: Exception) -> BadRow:
    is_unknown = isinstance(error, UnidentifiedImageError)
    reason = "it is not a picture" if is_unknown else getattr(error, "strerror", None) or first_line(error)
    return BadRow(f"the picture {path[:400]} can't be read: {reason}")


def augmented(picture: Picture) -> Image.Image:
    """Opens a picture with its augmentations, which follow from its seed alone."""
    rng = np.random.default_rng(picture.seed or picture.ids[:1])
    if not picture.path:
        return Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
    try:
        image = open_picture(picture.path)
    except BadRow as error:
        raise TunecliError(f"Since the data was checked, {error}.") from error
    for name in picture.augment:
        image = {"crop": _crop, "flip": _flip, "colour": _colour}[name](image, rng)
    return image


def _crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    area, aspect = rng.uniform(*_CROP_AREA), _CROP_ASPECT ** rng.uniform(-1, 1)
    width, height = (
        max(1, round(side * min(1, math.sqrt(area * stretch))))
        for side, stretch in zip(image.size, (aspect, 1 / aspect), strict=True)
    )
    left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height))


def _flip(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


def _colour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(*_COLOUR_FACTORS))
    return image
