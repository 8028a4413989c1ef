"""CIFAR-10 and CelebA in each distributed layout."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from support import Payload, pixels_of, random_images, save_celeba, save_cifar10, save_pngs
from torchvision.transforms import functional as transforms

from repro.core.errors import InputError
from repro.data import celeba
from repro.data.sources import open_images, open_test_images

CIFAR_IMAGES = random_images(10, size=32)


def create_python2_pickle(planes):
    """Reproduce the opcodes of an official batch, in which Python 2 wrote bytes as BINSTRING."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K" + bytes([len(planes)]) + b"M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89T" + planes.size.to_bytes(4, "little") + planes.tobytes() + b"tbu."
    )


def save_python_batches(directory, dump):
    directory.mkdir(parents=True)
    for number, batch in enumerate(np.split(CIFAR_IMAGES, 5), 1):
        content = dump(batch.transpose(0, 3, 1, 2).reshape(len(batch), -1))
        assert pickle.loads(content, encoding="bytes")[b"data"].shape == (2, 3072)
        (directory / f"data_batch_{number}").write_bytes(content)
    return directory


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
@pytest.mark.parametrize("layout", ["binary", "python 2", 2, 4, 5])
def test_cifar10_opens_from_archive_directory_or_parent(tmp_path, layout):
    root = tmp_path / "data"
    if layout == "binary":
        directory = save_cifar10(root / "cifar-10-batches-bin", CIFAR_IMAGES)
    else:
        dump = (
            create_python2_pickle
            if layout == "python 2"
            else lambda a: pickle.dumps({b"data": a}, layout)
        )
        directory = save_python_batches(root / "cifar-10-batches-py", dump)
    shutil.make_archive(tmp_path / "cifar", "gztar", root)
    for source in (directory, root, tmp_path / "cifar.tar.gz"):
        images = open_images(source, "cifar10")
        assert np.array_equal(pixels_of(images), CIFAR_IMAGES) and not images.official


def test_corrupt_cifar10_is_rejected_and_not_modified(cli, tmp_path):
    def prepare(source):
        return cli("prepare", source, "--as", "CIFAR-10", "--out", tmp_path / "x.npz")

    directory = save_cifar10(tmp_path / "batches", CIFAR_IMAGES)
    shutil.make_archive(tmp_path / "cifar", "gztar", directory)
    archive = tmp_path / "cifar.tar.gz"
    original = archive.read_bytes()
    flipped = original[:9000] + bytes([original[9000] ^ 1]) + original[9001:]
    for content in (original[: len(original) // 2], flipped, b"<!DOCTYPE html>"):
        archive.write_bytes(content)
        assert prepare(archive).is_input_error("again") and archive.read_bytes() == content
    last_batch = directory / "data_batch_5.bin"
    for length in (5000, 3073):
        last_batch.write_bytes(last_batch.read_bytes()[:length])
        assert prepare(directory).is_input_error("truncated")
    last_batch.unlink()
    assert prepare(directory).is_input_error("lacks CIFAR-10's data_batch_5")
    (directory / "data_batch_5").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    assert prepare(directory).is_input_error("it would run")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "x.npz").exists()


@pytest.fixture
def celeba_directory(tmp_path):
    return save_celeba(tmp_path / "root" / "celeba", n=6, train=4)


def load_with_authors_transform(path):
    """Apply the authors' preprocessing: a 128×128 crop centered on (89, 121), then Resize(64)."""
    square = transforms.crop(Image.open(path), top=121 - 64, left=89 - 64, height=128, width=128)
    return np.asarray(transforms.resize(square, 64))


def test_every_celeba_layout_matches_authors_preprocessing(celeba_directory, tmp_path):
    expected = [
        load_with_authors_transform(celeba_directory / "img_align_celeba" / f"{n:06}.jpg")
        for n in (1, 2, 3, 4)
    ]

    official = tmp_path / "official"
    shutil.make_archive(official / "img_align_celeba", "zip", celeba_directory, "img_align_celeba")
    shutil.copy(celeba_directory / "list_eval_partition.txt", official)
    kaggle = tmp_path / "kaggle"
    shutil.copytree(
        celeba_directory / "img_align_celeba", kaggle / "img_align_celeba" / "img_align_celeba"
    )
    rows = (celeba_directory / "list_eval_partition.txt").read_text().replace(" ", ",")
    (kaggle / "list_eval_partition.csv").write_text("image_id,partition\n" + rows)
    shutil.make_archive(tmp_path / "archive", "zip", kaggle)
    shutil.copy(official / "img_align_celeba.zip", celeba_directory)  # torchvision keeps it

    sources = [
        celeba_directory,
        celeba_directory.parent,
        celeba_directory / "img_align_celeba",
        official,
        kaggle,
    ]
    sources += [official / "img_align_celeba.zip", tmp_path / "archive.zip"]
    for source in [*sources, kaggle / "img_align_celeba" / "img_align_celeba"]:
        images = open_images(source, "celeba")
        assert np.array_equal(pixels_of(images), expected) and not images.official


def test_celeba_without_partition_file_is_split_by_number(celeba_directory, monkeypatch):
    (celeba_directory / "list_eval_partition.txt").unlink()
    monkeypatch.setattr(celeba, "COUNT", 5)
    images = open_images(celeba_directory, "celeba")
    assert (images.count, images.official) == (5, "celeba")


def test_corrupt_celeba_is_rejected(cli, celeba_directory, tmp_path):
    def prepare(source):
        return cli("prepare", source, "--as", "celeba", "--out", tmp_path / "x.npz")

    archive = tmp_path / "img_align_celeba.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", celeba_directory)
    archive.write_bytes(archive.read_bytes()[:5000])
    assert prepare(archive).is_input_error("complete zip file")
    archive.write_text("<!DOCTYPE html><title>Google Drive - Quota exceeded</title>")
    assert prepare(archive).is_input_error("quota")
    third_image = celeba_directory / "img_align_celeba" / "000003.jpg"
    Image.new("RGB", (64, 64)).save(third_image)
    assert prepare(celeba_directory).is_input_error("000003.jpg: it is 64×64")
    third_image.unlink()
    assert prepare(celeba_directory).is_input_error(
        "lacks 1 of CelebA's 4 training images, such as 000003.jpg"
    )
    assert not (tmp_path / "x.npz").exists()


def test_image_directory_is_not_cifar10_because_of_a_subdirectory(tmp_path):
    save_cifar10(tmp_path / "cifar-10-batches-bin", CIFAR_IMAGES)
    np.savez(tmp_path / "samples.npz", images := random_images(3))
    with pytest.raises(InputError, match="both CIFAR-10's batches and image arrays"):
        open_images(tmp_path)
    save_pngs(tmp_path, images)
    assert np.array_equal(pixels_of(open_images(tmp_path)), images)
    assert np.array_equal(pixels_of(open_test_images(tmp_path, "flowers")), images)
    assert np.array_equal(pixels_of(open_images(tmp_path, "cifar10")), CIFAR_IMAGES)
