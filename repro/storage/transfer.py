"""Resumable HTTP transfers. No exception from this module contains a URL or a response body."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus, client
from pathlib import Path

import requests
import tenacity
import urllib3
from gdown.download import DEFAULT_USER_AGENT, get_url_from_gdrive_confirmation
from gdown.exceptions import FileURLRetrievalError
from gdown.parse_url import parse_url
from tqdm import tqdm

from repro.storage.files import read_optional_record, write_record

MAX_ATTEMPTS = 7  # consecutive requests that add no bytes; the delays total 63 s
MAX_UNANSWERED_ATTEMPTS = 3  # if the server has never responded, as on an offline machine
MAX_RESTARTS = 5  # from offset 0, because the server ignores Range or the file changes
INITIAL_DELAY_SECONDS = 1.0
MAX_DELAY_SECONDS = 120
TIMEOUT_SECONDS = (15, 60)  # connect, read

_CHUNK_BYTES = 64 << 10
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
# Range offsets must refer to the bytes on disk. Google Drive expects a browser's User-Agent.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": DEFAULT_USER_AGENT}


class TransferError(Exception):
    """The server did not deliver the file."""


class TransientError(TransferError):
    """A repetition of the request may succeed."""

    def __init__(self, cause: str, retry_after_seconds: int = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


@dataclass(frozen=True)
class Version:
    """The response headers that identify one version of a remote file."""

    validator: str | None = None  # a strong ETag or Last-Modified value
    size: int | None = None

    def matches(self, other: "Version") -> bool:
        return self == other and None not in (self.validator, self.size)

    def conflicts_with(self, other: "Version") -> bool:
        pairs = (self.validator, other.validator), (self.size, other.size)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)


class Transfer:
    """Downloads `url` to `path`, and resumes from the bytes that are already there."""

    def __init__(self, url: str, path: Path, progress_bar: tqdm) -> None:
        self.is_resumed = False
        self._url, self._path, self._progress_bar = url, path, progress_bar
        self._version_path = path.with_suffix(".json")
        self._has_response, self._restart_count = False, 0
        path.parent.mkdir(exist_ok=True)
        self.version = Version(**read_optional_record(self._version_path))

    @property
    def is_single_version(self) -> bool:
        """Whether all bytes are known to come from the same version of the remote file."""
        return not self.is_resumed or self.version.validator is not None

    def run(self, cached_version: Version) -> bool:
        """Complete the file, or return False without reading it if `cached_version` is current."""
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=self._should_stop,
            wait=_compute_delay,
            reraise=True,
        )
        with requests.Session() as session:
            session.headers.update(_HEADERS)
            is_complete = False
            while not is_complete:  # a request that adds bytes resets the attempt count
                is_complete = retry(self._request_remainder, session, cached_version)
                if self.version.matches(cached_version):
                    return False
        return True

    def _should_stop(self, state: tenacity.RetryCallState) -> bool:
        limit = MAX_ATTEMPTS if self._has_response else MAX_UNANSWERED_ATTEMPTS
        return state.attempt_number >= limit

    def _request_remainder(self, session: requests.Session, cached_version: Version) -> bool:
        """Make one request, and return whether the file is complete."""
        offset = self._path.stat().st_size if self._path.exists() else 0
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        if offset and self.version.validator:
            headers["If-Range"] = self.version.validator
        with _translate_errors(), _send_request(session, self._url, headers) as response:
            self._has_response = True
            if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                self._restart()
                return False
            _check_status(response)
            start, version = _parse_headers(response)
            if start and (start != offset or version.conflicts_with(self.version)):
                self._restart()  # the server ignored If-Range, or sent another range
                return False
            if offset and _is_html(response) and version.size != self.version.size:
                raise TransferError("the server sent a web page, such as a quota notice")
            self.is_resumed = start != 0
            if not self.is_resumed:
                self.version = version
                if version.matches(cached_version):
                    return True
                if offset:
                    self._restart()
                write_record(self._version_path, asdict(version))
            return self._append_body(response, start, version.size)

    def _restart(self) -> None:
        self._path.unlink(missing_ok=True)
        self._path.touch()  # an empty file still shows that the cached version is outdated
        self._restart_count += 1
        if self._restart_count > MAX_RESTARTS:
            raise TransferError("the server interrupts the transfer and does not resume it")

    def _append_body(self, response: requests.Response, start: int, size: int | None) -> bool:
        self._progress_bar.total = size
        with self._path.open("ab") as file:
            try:
                with _translate_errors():
                    # `iter_content` would drop the incomplete chunk before a disconnect.
                    while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
                        file.write(chunk)
                        self._progress_bar.update(file.tell() - self._progress_bar.n)
            except TransientError:
                if file.tell() == start:
                    raise
                return False
            if size is not None and start == file.tell() < size:
                raise TransientError("the response has no body")
            return size is None or file.tell() >= size


def _send_request(
    session: requests.Session, url: str, headers: dict[str, str]
) -> requests.Response:
    """Send a GET request. For a Google Drive link, follow the confirmation page of large files."""
    drive_id, _ = parse_url(url)
    if drive_id:
        url = f"https://drive.google.com/uc?id={drive_id}"
    response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
    for _ in range(3):
        if not (drive_id and response.ok and _is_html(response)):
            break
        url = get_url_from_gdrive_confirmation(response.text)
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
    return response


def _is_html(response: requests.Response) -> bool:
    return response.headers.get("Content-Type", "").startswith("text/html")


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Replace the libraries' exceptions, whose messages quote the URL."""
    try:
        yield
    except (requests.exceptions.SSLError, urllib3.exceptions.SSLError):
        raise TransientError("the TLS connection failed") from None
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise TransientError("the connection timed out") from None
    except (requests.ConnectionError, urllib3.exceptions.ProtocolError):
        raise TransientError("the connection failed") from None
    except FileURLRetrievalError:
        raise TransferError("Google Drive reports a quota or permission error") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        raise TransferError(f"the request failed with {type(error).__name__}") from None


def _check_status(response: requests.Response) -> None:
    code = response.status_code
    cause = f"HTTP {code} {client.responses.get(code, '')}".strip()
    if code in _TRANSIENT_STATUS_CODES:
        retry_after = response.headers.get("Retry-After", "")
        raise TransientError(cause, int(retry_after) if retry_after.isdecimal() else 0)
    if code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        raise TransferError(cause)


def _compute_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    backoff = INITIAL_DELAY_SECONDS * 2 ** (state.attempt_number - 1)
    return min(MAX_DELAY_SECONDS, max(backoff, getattr(error, "retry_after_seconds", 0)))


def _parse_headers(response: requests.Response) -> tuple[int, Version]:
    """Return the offset of the body in the file, and the file's version."""
    headers = response.headers
    is_encoded = headers.get("Content-Encoding", "identity") != "identity"
    start, size = 0, "" if is_encoded else headers.get("Content-Length", "")
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
        if not match or is_encoded:
            return -1, Version()  # matches no offset, so the transfer restarts
        start, size = int(match[1]), match[2]
    return start, Version(_get_validator(response), int(size) if size.isdecimal() else None)


def _get_validator(response: requests.Response) -> str | None:
    """Return a strong validator as defined by RFC 9110, section 8.8, if the response has one."""
    headers = response.headers
    if not headers.get("ETag", "W/").startswith("W/"):
        return headers["ETag"]
    with suppress(KeyError, TypeError, ValueError):
        # Within the second of its last modification, a file can change and keep that time.
        if parsedate_to_datetime(headers["Last-Modified"]) < parsedate_to_datetime(headers["Date"]):
            return headers["Last-Modified"]
    return None
