import hashlib
import io
import random
import traceback
from email.utils import formatdate

import pytest
import requests
import torch
from file_server import start_server  # noqa: F401
from support import authors_layout, tiny_plan

from repro.core.errors import InputError
from repro.models import sources
from repro.models.store import open_model
from repro.storage.downloads import Download
from repro.workflow.planning import stores
from repro.workflow.planning.state import list_pending_jobs
from repro.workflow.stages.stage import run_job

OLD_CONTENT, NEW_CONTENT = (b"\x80" + random.Random(seed).randbytes(4_500_000) for seed in range(2))
CHECKSUM = f"md5:{hashlib.md5(OLD_CONTENT).hexdigest()}"
WEB_PAGE = b"\n<!DOCTYPE html><p>Too many users"
VALIDATORS = {
    "etag": lambda content: {"ETag": f'"{content[:9].hex()}"'},
    "last-modified": lambda content: {"Last-Modified": formatdate(content[1], usegmt=True)},
    "weak etag": lambda content: {"ETag": 'W/"same"'},
    "future last-modified": lambda content: {"Last-Modified": formatdate(2**32, usegmt=True)},
    "none": lambda content: {},
}


@pytest.fixture
def url(server):
    server.files["/file"] = OLD_CONTENT
    return f"{server.url}/file"


def fail_after_first_request(server):
    server.offsets.clear()
    server.on_request = lambda number: 503 if number > 1 else None


def test_redirect_is_followed_and_file_with_checksum_is_fetched_once(server, url):
    server.files["/redirect"], server.bytes_per_connection = url, len(OLD_CONTENT)
    download = Download(f"{server.url}/redirect", "file.bin", CHECKSUM)
    assert download.fetch().read_bytes() == download.fetch().read_bytes() == OLD_CONTENT
    assert server.offsets == [0, 0]


def test_download_resumes_after_disconnects_and_503(server):
    server.files["/large"] = content = OLD_CONTENT * 4
    server.on_request = lambda number: 503 if number % 3 else None
    assert Download(f"{server.url}/large", "file.bin").fetch().read_bytes() == content
    assert server.offsets[2::3] == list(range(0, len(content), 2_000_000))
    assert server.delays == [1, 2] * 10


def test_retry_after_extends_the_delay(server, url):
    server.retry_after, server.on_request = 30, lambda number: 503 if number == 1 else None
    assert Download(url, "file.bin").fetch().read_bytes() == OLD_CONTENT and server.delays == [30]


def test_failed_download_keeps_its_bytes(server, url):
    download = Download(url, "file.bin", CHECKSUM)
    fail_after_first_request(server)
    with pytest.raises(InputError, match="503"):
        download.fetch()
    server.on_request, server.files["/file"] = lambda _: None, WEB_PAGE
    with pytest.raises(InputError, match="web page"):
        download.fetch()
    server.offsets, server.files["/file"] = [], OLD_CONTENT
    assert download.fetch().read_bytes() == OLD_CONTENT
    assert server.offsets == [2_000_000, 4_000_000]
    assert not download.path.with_name(".partial").exists()


@pytest.mark.parametrize("supports_if_range", [True, False])
@pytest.mark.parametrize("validator", VALIDATORS)
def test_two_versions_are_never_concatenated(server, url, validator, supports_if_range):
    server.get_validators, server.supports_if_range = VALIDATORS[validator], supports_if_range
    server.on_request = lambda number: server.files.update(
        {"/file": NEW_CONTENT if number > 1 else OLD_CONTENT}
    )
    assert Download(url, "file.bin").fetch().read_bytes() == NEW_CONTENT


@pytest.mark.parametrize("content", [NEW_CONTENT, NEW_CONTENT[:1000]], ids=["same size", "shorter"])
@pytest.mark.parametrize("validator", ["etag", "none"])
@pytest.mark.parametrize("has_checksum", [True, False])
def test_partial_file_of_another_version_is_discarded(
    server, url, content, validator, has_checksum
):
    checksum = f"md5:{hashlib.md5(content).hexdigest()}" if has_checksum else None
    download, server.get_validators = Download(url, "file.bin", checksum), VALIDATORS[validator]
    fail_after_first_request(server)
    with pytest.raises(InputError):
        download.fetch()
    server.on_request, server.files["/file"] = lambda _: None, content
    assert download.fetch().read_bytes() == content


@pytest.mark.parametrize(
    ("path", "checksum", "settings", "cause"),
    [
        ("/file", "sha256:00", {}, "SHA256 checksum"),
        ("/quota", None, {}, "web page"),
        ("/missing", CHECKSUM, {}, "404"),
        ("/file", None, {"supports_range": False}, "does not resume"),
        ("/file", None, {"bytes_per_connection": 0}, "connection failed"),
    ],
)
def test_failure_names_cause_and_remedy(server, url, path, checksum, settings, cause):
    server.files["/quota"] = WEB_PAGE
    vars(server).update(settings)
    download = Download(server.url + path, "file.bin", checksum)
    with pytest.raises(InputError, match=cause) as error:
        download.fetch()
    assert f"get it from {download.url} and save it as {download.path}" in str(error.value)
    assert not download.path.exists()


def test_google_drive_confirmation_page_is_followed(server, url, monkeypatch):
    server.files["/uc"] = f'<html><form id="download-form" action="{url}"></form>'.encode()
    get = requests.Session.get

    def get_from_loopback(session, target, **options):
        return get(session, target.replace("https://drive.google.com", server.url), **options)

    monkeypatch.setattr(requests.Session, "get", get_from_loopback)
    download = sources.PUBLISHED_CHECKPOINTS["celeba"]
    assert download.fetch().read_bytes() == OLD_CONTENT
    download.path.unlink()
    server.files["/uc"] = WEB_PAGE
    with pytest.raises(InputError, match="quota") as error:
        download.fetch()
    assert download.url in str(error.value)


def test_manually_saved_file_is_verified_and_never_deleted(server, url):
    download = Download(url, "file.bin", CHECKSUM)
    download.path.parent.mkdir(parents=True)
    download.path.write_bytes(OLD_CONTENT[:-1])
    with pytest.raises(InputError, match="MD5 checksum"):
        download.fetch()
    assert download.path.read_bytes() == OLD_CONTENT[:-1]
    download.path.write_bytes(OLD_CONTENT)
    assert download.fetch() == download.path and not server.offsets


def test_file_saved_after_a_failed_download_is_used_without_a_request(server):
    url = f"{server.url}/private"
    with pytest.raises(InputError, match="404"):
        sources.locate_model(url)
    sources.get_model_download(url).path.write_bytes(NEW_CONTENT)
    server.files["/private"] = OLD_CONTENT
    assert sources.locate_model(url).read_bytes() == NEW_CONTENT and len(server.offsets) == 1


def test_file_without_a_record_is_used_until_the_url_delivers_another(server, url):
    path = sources.get_model_download(url).path
    path.parent.mkdir(parents=True)
    path.write_bytes(NEW_CONTENT)
    fail_after_first_request(server)
    assert sources.locate_model(url).read_bytes() == NEW_CONTENT
    server.on_request = lambda _: None
    assert sources.locate_model(url).read_bytes() == OLD_CONTENT
    assert [backup.read_bytes() for backup in path.parent.glob(f"*-{path.name}")] == [NEW_CONTENT]


def test_file_with_corrupt_record_is_revalidated(server, url):
    sources.locate_model(url).with_name(".download.json").write_text("{")
    server.files["/file"] = NEW_CONTENT
    assert sources.locate_model(url).read_bytes() == NEW_CONTENT


@pytest.mark.parametrize("validator", VALIDATORS)
def test_changed_url_is_downloaded_again(server, url, validator):
    server.get_validators = VALIDATORS[validator]
    assert sources.locate_model(url).read_bytes() == OLD_CONTENT
    server.files["/file"] = NEW_CONTENT
    assert sources.locate_model(url).read_bytes() == NEW_CONTENT


@pytest.mark.parametrize("validator", ["etag", "last-modified"])
def test_unchanged_url_costs_one_request(server, url, validator):
    server.get_validators = VALIDATORS[validator]
    inode = sources.locate_model(url).stat().st_ino
    server.offsets.clear()
    assert sources.locate_model(url).stat().st_ino == inode and server.offsets == [0]


def test_cached_model_is_used_offline(server, url, capsys):
    sources.locate_model(url)
    server.files["/file"] = WEB_PAGE
    assert sources.locate_model(url).read_bytes() == OLD_CONTENT
    server.stop()
    assert sources.locate_model(url).read_bytes() == OLD_CONTENT
    assert capsys.readouterr().err.count("Using the cached") == 2
    assert server.delays == [1, 2]


def test_cached_model_is_not_used_once_it_is_known_to_be_outdated(server, url):
    sources.locate_model(url)
    server.files["/file"] = NEW_CONTENT
    fail_after_first_request(server)
    with pytest.raises(InputError, match="503"):
        sources.locate_model(url)
    server.stop()
    with pytest.raises(InputError, match="connection failed"):
        sources.locate_model(url)


def test_new_run_loads_the_changed_url_and_existing_run_keeps_its_copy(server, tmp_path):
    datasets = {"cifar10": {"model": f"{server.url}/f/?dl=1"}}
    settings = {"only": ["cifar10"], "datasets": datasets}

    def get_model_id(run_name, bias):
        state = authors_layout("cifar10") | {"conv_out.bias": torch.full([3], bias)}
        torch.save(state, file := io.BytesIO())
        server.files["/f/"] = file.getvalue()
        plan = tiny_plan(tmp_path / run_name, settings)
        (plan.work / "plans").mkdir(parents=True, exist_ok=True)
        for job in list_pending_jobs(plan):
            if job.rule == "load":
                run_job(plan, job)
        return stores.read_model_id(plan, "cifar10")

    first_id = get_model_id("first", 1.0)
    assert get_model_id("second", 2.0) != first_id
    assert get_model_id("first", 2.0) == first_id and server.offsets == [0, 0]


def test_non_checkpoint_response_is_not_cached(server):
    server.files["/model"] = b'{"error": "quota exceeded"}'
    for _ in range(2):
        with pytest.raises(InputError, match="expected file format"):
            open_model(f"{server.url}/model")
    assert server.offsets == [0, 0]


@pytest.mark.parametrize(
    "template",
    [
        "http://user:SECRET@{host}/missing/SECRET?token=SECRET#SECRET",
        "http://{host}/echo?id=SECRET",
        "http://SECRET@{host}/file?token=SECRET",
        "http://{host}/loop?token=SECRET",
        "http://127.0.0.1:SECRET/SECRET@{host}/file",
        "http://user:SECRET℀@{host}/file",
        "http://user:SECRETη@{host}/file",
        "ftp://user:SECRET@{host}/file",
    ],
)
def test_credentials_appear_in_no_message_or_file(server, url, cache, capfd, caplog, template):
    server.files |= {"/echo": b"invalid token SECRET", "/loop": "/loop?token=SECRET"}
    url, messages = template.format(host=server.url.removeprefix("http://")), []
    for _ in range(2):
        try:
            sources.locate_model(url)
        except InputError as error:
            messages += traceback.format_exception(error)
        server.stop()
    messages += [*capfd.readouterr(), caplog.text]
    assert any(messages) and "secret" not in "".join(messages).lower()
    for path in cache.rglob("*"):
        assert "SECRET" not in path.name
        assert path.is_dir() or b"SECRET" not in path.read_bytes()
