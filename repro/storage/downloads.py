"""The download cache: verifies its files, and keeps those without a checksum up to date."""

import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from repro.core import progress
from repro.core.errors import InputError
from repro.core.redaction import redact_urls, strip_url
from repro.core.types import Record
from repro.storage.files import (
    compute_fingerprint,
    get_cache_directory,
    hash_file,
    read_optional_record,
    remove_path,
    sync_file,
    write_record,
)

_MAX_TRANSFERS = 4  # complete transfers of a file whose server provides no validator


class _DownloadError(Exception):
    """The message continues a sentence whose subject is the file."""


@dataclass(frozen=True)
class Download:
    url: str
    name: str
    checksum: str | None = None  # "md5:…" or "sha256:…"
    signatures: tuple[bytes, ...] = (b"",)  # the valid prefixes of the content
    is_immutable: bool = False  # disables revalidation, as a checksum does
    is_user_url: bool = False  # then even the path may be an access token

    @property
    def path(self) -> Path:
        return get_cache_directory() / "downloads" / compute_fingerprint(self.url) / self.name

    @property
    def display_url(self) -> str:
        """The URL for messages. Of the query, it keeps only what the published links need."""
        return strip_url(self.url) if self.is_user_url else redact_urls(self.url)

    @property
    def _partial_path(self) -> Path:
        return self.path.with_name(".partial") / "content"

    @property
    def _record_path(self) -> Path:
        """Stores the `sha256` and `version` of the last download. `sha256` is None if it failed."""
        return self.path.with_name(".download.json")

    def fetch(self) -> Path:
        """Return the cached file, after downloading it if it is missing or outdated."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(".lock")):
            try:
                if not self.path.exists():
                    write_record(self._record_path, {"sha256": None})
                    self._download({})
                elif error := self._find_error(self.path):
                    raise InputError(
                        f"{self.path} {error}; delete it, or replace it from {self.display_url}"
                    )
                elif not (self.checksum or self.is_immutable):
                    self._revalidate()
            except _DownloadError as failure:
                raise InputError(
                    f"{self.name} {failure}; run the command again, or get it from "
                    f"{self.display_url} and save it as {self.path}"
                ) from None
        return self.path

    def _revalidate(self) -> None:
        # A file without a record may come from the user or from an earlier release.
        record = read_optional_record(self._record_path)
        if record and record.get("sha256") != hash_file(self.path):
            _print_notice(f"Using {self.path}, which was saved manually; delete it to download.")
            return
        try:
            self._download(record)
        except _DownloadError as failure:
            if record and self._partial_path.exists():  # the server has another version
                raise
            _print_notice(f"Using the cached {self.path}, because {self.display_url} {failure}.")

    def _download(self, record: Record) -> None:
        """Update the cached file, which `record` describes if this release downloaded it."""
        version = self._transfer(record.get("version", {}))
        partial_path = self._partial_path
        if version is not None:
            if error := self._find_error(partial_path):
                remove_path(partial_path.parent)
                raise _DownloadError(error)
            digest = hash_file(partial_path)
            if self.path.exists() and not record and (old_digest := hash_file(self.path)) != digest:
                backup_path = self.path.replace(
                    self.path.with_name(f"{old_digest[:12]}-{self.name}")
                )
                _print_notice(f"{self.display_url} has changed; the old file is {backup_path}.")
            sync_file(partial_path)
            # A kill between these steps leaves no record, so the next call revalidates.
            self._record_path.unlink(missing_ok=True)
            partial_path.replace(self.path)
            write_record(self._record_path, {"sha256": digest, "version": version})
        remove_path(partial_path.parent)

    def _transfer(self, cached_version: Record) -> Record | None:
        """Complete the partial file and return its version, or None if that is `cached_version`.

        If the file was resumed without a validator, it may consist of two versions. It is then
        accepted only if it matches the checksum, or if the next transfer gives the same bytes.
        """
        from repro.storage.transfer import Transfer, TransferError, Version  # its imports are slow

        partial_path, previous_digest = self._partial_path, None
        for _ in range(_MAX_TRANSFERS):
            with progress.create_progress_bar(
                self.name, None, unit="B", unit_scale=True
            ) as progress_bar:
                transfer = Transfer(self.url, partial_path, progress_bar)
                try:
                    if not transfer.run(Version(**cached_version)):
                        return None
                except TransferError as error:
                    raise _DownloadError(f"could not be downloaded ({error})") from None
            if self.checksum:
                is_final = not (transfer.is_resumed and self._find_error(partial_path))
            else:
                is_final = transfer.is_single_version
            if is_final or (digest := hash_file(partial_path)) == previous_digest:
                return asdict(transfer.version)
            previous_digest = digest
            partial_path.write_bytes(b"")
        raise _DownloadError(f"had different content in each of {_MAX_TRANSFERS} transfers")

    def _find_error(self, path: Path) -> str | None:
        if is_web_page(path):
            return "is a web page, such as a quota or sign-in notice"
        if not _read_first_bytes(path).startswith(self.signatures):
            return "does not have the expected file format"  # its content could quote the URL
        if self.checksum:
            algorithm, expected = self.checksum.split(":")
            if (actual := hash_file(path, algorithm)) != expected:
                return f"has the {algorithm.upper()} checksum {actual}, expected {expected}"
        return None


def _print_notice(message: str) -> None:
    print(message, file=sys.stdout if progress.on_stdout else sys.stderr, flush=True)


def _read_first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def is_web_page(path: Path) -> bool:
    return bool(
        re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", _read_first_bytes(path), re.I)
    )


def reject_web_page(path: Path) -> None:
    if path.is_file() and is_web_page(path):
        raise InputError(
            f"{path} is a web page, such as a quota or sign-in notice, saved under that name; "
            "download the file again"
        )
