"""Custom image sets and the `prepare` command."""

import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import Payload, pixels_of, random_images, save_pngs

from repro.core.errors import InputError
from repro.data.images import fingerprint_images
from repro.data.sources import open_images
from repro.storage.files import fingerprint_files


@pytest.fixture
def mixed_directory(tmp_path):
    """Return a directory with nested, hidden and non-image files, and its images in path order."""
    images, directory = random_images(4), tmp_path / "mes données"
    for name, image in zip(["B.PNG", "a b/é.Bmp", "a b/ü/z.tif", "c.png"], images, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / name)
    for name in [".DS_Store", "._c.png", "notes.txt", "__MACOSX/c.png", ".thumbnails/c.png"]:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(b"not an image")
    return directory, images


def test_directory_and_zip_give_equal_images(cli, mixed_directory, tmp_path):
    directory, images = mixed_directory
    for source in (directory, shutil.make_archive(tmp_path / "all", "zip", directory)):
        assert cli("prepare", source, "--out", tmp_path / "x.npz").status == 0
        assert np.array_equal(np.load(tmp_path / "x.npz")["images"], images)


def test_symlinks_do_not_duplicate_images(mixed_directory):
    directory, images = mixed_directory
    (directory / "z.png").symlink_to(directory / "c.png")
    (directory / "z").symlink_to(directory / "a b")
    (directory / "a b" / "up").symlink_to(directory)
    assert np.array_equal(pixels_of(open_images(directory)), images)


def test_every_pixel_format_converts_to_rgb(tmp_path):
    Image.new("RGBA", (4, 4), (10, 20, 30, 40)).save(tmp_path / "0.png")
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 200, 100, 50])
    palette.save(tmp_path / "1.png", transparency=bytes([0, 128]))
    Image.new("L", (4, 4), 77).save(tmp_path / "2.png")
    for name in ("3.png", "4.tiff", "5.pgm"):
        Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / name)
    expected = [[10, 20, 30], [200, 100, 50], [77] * 3, *[[100] * 3] * 3]
    assert pixels_of(open_images(tmp_path))[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("corruption", ["empty", "truncated", "size"])
def test_invalid_file_is_named_and_nothing_is_written(cli, tmp_path, corruption):
    invalid_path = save_pngs(tmp_path / "in", random_images(3)) / "002.png"
    if corruption == "size":
        Image.new("RGB", (9, 8)).save(invalid_path)
    else:
        invalid_path.write_bytes(
            invalid_path.read_bytes()[: 100 if corruption == "truncated" else 0]
        )
    assert cli("prepare", invalid_path.parent, "--out", tmp_path / "x.npz").is_input_error(
        "002.png"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_npz_opens_with_any_compression_and_memory_order(tmp_path, save, order):
    images, path = np.array(random_images(5), order=order), tmp_path / "x.npz"
    for arrays in ({"labels": np.arange(5), "images": images}, {"arr_0": images}):
        save(path, **arrays)
        assert np.array_equal(open_images(path).read([4, 0]), images[[4, 0]])
    save(path, images[..., 0])
    assert np.array_equal(pixels_of(open_images(path)), images[..., :1])


def test_invalid_npz_files_are_rejected_and_run_no_code(tmp_path):
    images, path = random_images(5), tmp_path / "x.npz"
    for arrays, cause in [
        ({"images": images / 255}, "--pixel-range"),
        ({"images": images[..., :2]}, "N×H×W×C"),
        ({"images": images[0]}, "N×H×W×C"),
        ({"images": images[:0]}, "no images"),
        ({"a": images, "b": images}, "no array named"),
        ({"images": np.array([Payload(tmp_path / "ran")])}, "uint8"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(InputError, match=cause):
            open_images(path)
    assert not (tmp_path / "ran").exists()


def test_flipped_bit_in_npz_fails_crc(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, images=random_images(500))
    content = bytearray(path.read_bytes())
    content[50_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="CRC"):
        open_images(path)


def test_newer_format_version_is_rejected(tmp_path):
    np.savez(tmp_path / "x.npz", images=random_images(2))
    with zipfile.ZipFile(tmp_path / "x.npz", "a") as archive:
        archive.comment = b'ddim-repro {"format": 99}'
    with pytest.raises(InputError, match="format 99"):
        open_images(tmp_path / "x.npz")


def save_oriented(path, upright, orientation):
    """Save the pixels that a viewer turns into `upright` for this EXIF orientation."""
    stored = {
        1: upright,
        2: upright[:, ::-1],
        3: upright[::-1, ::-1],
        4: upright[::-1],
        5: upright.swapaxes(0, 1),
        6: np.rot90(upright),
        7: upright[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(upright, -1),
    }[orientation]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).save(path, exif=exif, lossless=True, quality=100)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png", "tiff"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    upright = np.arange(0, 192, 2, np.uint8).reshape(8, 12, 1).repeat(3, axis=2)
    for orientation in range(1, 9):
        save_oriented(tmp_path / f"{9 - orientation}.{suffix}", upright, orientation)
    errors = np.abs(pixels_of(open_images(tmp_path)).astype(int) - upright)
    assert len(errors) == 8 and errors.max() <= (1 if suffix == "jpg" else 0)


@pytest.mark.parametrize(
    ("name", "orientation", "is_key_kept"),
    [("b.jpg", 1, True), ("b.tiff", 6, True), ("b.jpg", 2, False), ("b.webp", 6, False)],
)
def test_cache_key_changes_only_if_decoding_changed(tmp_path, name, orientation, is_key_kept):
    save_oriented(save_pngs(tmp_path, random_images(1)) / name, random_images(1)[0], orientation)
    images = open_images(tmp_path)
    assert (fingerprint_images(images) == fingerprint_files(images.files)) == is_key_kept


@pytest.mark.parametrize("name", ["stack.tiff", "animation.png"])
def test_multi_frame_file_is_not_one_image(cli, tmp_path, name):
    images, output = random_images(4), tmp_path / "x.npz"
    directory = save_pngs(tmp_path / "in", images[:1])
    first, *others = map(Image.fromarray, images[1:])
    first.save(directory / name, save_all=True, append_images=others)
    assert cli("prepare", directory, "--out", output).is_input_error("--frames all")
    with pytest.raises(InputError, match="has 3 pages"):
        fingerprint_images(open_images(directory))
    for frames, expected in [("all", images), ("first", images[:2])]:
        assert cli("prepare", directory, "--out", output, "--frames", frames).status == 0
        assert np.array_equal(np.load(output)["images"], expected)
    assert np.array_equal(pixels_of(open_images(directory / name)), images[1:])


def test_camera_jpeg_with_preview_is_one_image(tmp_path):
    image, preview = Image.new("RGB", (8, 8)), Image.new("RGB", (4, 4))
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    assert pixels_of(open_images(tmp_path)).shape == (1, 8, 8, 3)
