"""Limits on the memory and time that an untrusted file can consume. See docs/inputs.md."""

from pathlib import Path

MAX_CONFIG_BYTES = 128 << 10
MAX_CONFIG_DEPTH = 16
MAX_CONFIG_VALUES = 100_000  # after expanding YAML aliases
MAX_CELLS = 10_000  # per run, counting each seed separately
MAX_TEXT_BYTES = 10 << 20  # a table, a JSON file or a list of names

MAX_IMAGE_SIDE = 8192
MAX_IMAGE_FILE_BYTES = 256 << 20
MAX_FEATURES = 4096  # per statistics file, or per image under the pixel metric

# An archive that unpacks to more than MAX_UNCHECKED_ARCHIVE_BYTES must not exceed
# MAX_COMPRESSION_RATIO. Photographs reach 2, handwritten digits 5, and a zip bomb 1,000.
MAX_UNCHECKED_ARCHIVE_BYTES = 256 << 20
MAX_COMPRESSION_RATIO = 100

MAX_CHECKPOINT_KEY_CHARACTERS = 10_000_000  # all nested keys, after expanding references
MAX_CHECKPOINT_NETWORKS = 64
MAX_PARAMETERS = 2_000_000_000
MAX_BLOCKS = 200  # in a U-Net's downsampling path
MAX_TIMESTEPS = 100_000


def read_limited_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read `path`. Like the checks below, raise ValueError for `wrap_read_errors` to convert."""
    require_size(size := path.stat().st_size, max_bytes)
    with path.open("rb") as file:
        return file.read(size)


def require_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        limit = f"{max_bytes >> 20:,} MB" if max_bytes >> 20 else f"{max_bytes >> 10} kB"
        raise ValueError(f"it is over the limit of {limit}")


def check_unpacked_size(unpacked_size: int, file_size: int) -> None:
    if unpacked_size > max(MAX_UNCHECKED_ARCHIVE_BYTES, MAX_COMPRESSION_RATIO * file_size):
        raise ValueError(
            f"it would unpack to {unpacked_size >> 20:,} MB, "
            f"over {MAX_COMPRESSION_RATIO} times its size"
        )


def require_image_size(height: int, width: int) -> None:
    if max(height, width) > MAX_IMAGE_SIDE:
        raise ValueError(
            f"{width}×{height} is over the limit of {MAX_IMAGE_SIDE:,} pixels per side"
        )
