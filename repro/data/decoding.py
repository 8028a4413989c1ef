"""Decodes one image file to upright 8-bit RGB."""

import io
import struct
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from repro.core.limits import require_image_size

# Naming the decoders keeps Pillow from handing a disguised EPS file to Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
# MAX_IMAGE_SIDE is stricter than Pillow's limit, and rejects such an image with a one-line error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# The transposition that makes an image upright, by EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def count_frames(image: Image.Image) -> int:
    """Count an MPO file (a camera's JPEG) as one frame: the others are previews or gain maps."""
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def get_transposition(image: Image.Image) -> Image.Transpose | None:
    if image.format != "TIFF":  # Pillow's TIFF decoder applies the orientation itself
        with suppress(SyntaxError, struct.error):  # corrupt EXIF data does not affect the pixels
            # The base method reads only the header, while PNG's override decodes the image.
            return _TRANSPOSITIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return None


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    swaps_axes = get_transposition(image) in [_TRANSPOSITIONS[value] for value in range(5, 9)]
    return (image.height, image.width) if swaps_axes else image.size


def decode_upright(
    image: Image.Image, expected_size: tuple[int, int] | None, reference_name: str
) -> Image.Image:
    """The size is checked before decoding, so that larger images cannot exhaust the memory."""
    size, transposition = get_upright_size(image), get_transposition(image)
    if expected_size and size != expected_size:
        raise ValueError(
            f"it is {size[0]}×{size[1]}, but {reference_name} is "
            f"{expected_size[0]}×{expected_size[1]}; all images must be one size"
        )
    return (
        decode_rgb(image) if transposition is None else decode_rgb(image).transpose(transposition)
    )


def open_header(content: bytes) -> Image.Image:
    """Open an image file's `content` and check its size, without decoding the pixels."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    require_image_size(image.height, image.width)
    return image


def decode_rgb(image: Image.Image) -> Image.Image:
    """Decode to 8-bit RGB. Drop alpha as torch-fidelity does, and scale 16-bit values.

    Pillow's conversion would clip 16-bit values.
    """
    image.load()
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    image.info.pop("transparency", None)
    return image.convert("RGB")
