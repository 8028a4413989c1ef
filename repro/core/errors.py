"""Errors that a user can act on. Each is printed as one line, without a traceback."""

import errno
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from repro.core.memory_errors import is_out_of_memory
from repro.core.redaction import redact_secrets, redact_urls

# The prefix of an error message, by exit status.
MESSAGE_PREFIXES = {1: "ddim-repro: stopped: ", 2: "ddim-repro: error: "}
_OUT_OF_MEMORY = "out of memory; lower the batch size, or in training raise training.accumulation"
_TORCHVISION_MISMATCH = "torchvision does not match torch; install both from one index"


class ReproError(Exception):
    """An operation failed for a known reason."""

    exit_status = 1


class InputError(ReproError, ValueError):
    """A setting or an input file is invalid. The message names the cause."""

    exit_status = 2


class UnsupportedFormatError(InputError):
    """A later release wrote the file. Unlike a corrupt file, it is never replaced."""


class SamplingError(ReproError):
    """A sampler or a model gave no valid images. Its cells fail, and the run continues."""


@contextmanager
def wrap_read_errors(name: object, remedy: str = "") -> Iterator[None]:
    """Convert any exception raised while decoding the input `name` to an InputError."""
    try:
        yield
    except (ReproError, MemoryError):
        raise
    except Exception as error:  # decoders raise any exception type for corrupt data
        lines = redact_urls(getattr(error, "strerror", None) or str(error)).strip().splitlines()
        cause = lines[0][:200].rstrip(".") if lines else type(error).__name__
        suffix = f"; {remedy}" if remedy else ""
        raise InputError(f"cannot read {name}: {cause}{suffix}") from error


@contextmanager
def wrap_custom_errors(function_name: str, summary: str) -> Iterator[None]:
    """Convert any exception of custom code to a SamplingError that is safe to publish."""
    try:
        yield
    except SamplingError:  # a custom sampler has called a custom model, which failed
        raise
    except (Exception, SystemExit) as error:
        print_redacted_traceback(error)
        # The message goes into the report, so paths and URLs keep only their last component.
        directory_pattern = r"""(\w+:/)?(?<![\w)])/[^'"()\n]*/|\?(\w+=|\*)\S*"""
        message = " ".join(re.sub(directory_pattern, "", redact_secrets(str(error))).split())[:200]
        raise SamplingError(
            f"{function_name} {summary}: {type(error).__name__}: {message}"
        ) from None


def print_redacted_traceback(error: BaseException) -> None:
    """Print a traceback without secrets or source lines, whose literals can be credentials."""
    text = "".join(traceback.format_exception(error))
    print(redact_secrets(re.sub(r"(?m)^    .*\n", "", text)), end="", file=sys.stderr)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Convert an expected exception to a one-line message and an exit status."""
    try:
        yield
    except BrokenPipeError:  # as in `ddim-repro check table.csv | head`
        raise SystemExit(141) from None
    except (ReproError, OSError) as error:
        status = getattr(error, "exit_status", InputError.exit_status)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            status = ReproError.exit_status
        print(
            MESSAGE_PREFIXES[status] + redact_urls(" ".join(str(error).splitlines())),
            file=sys.stderr,
        )
        raise SystemExit(status) from None
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) or "operator torchvision::" in str(error)):
            raise
        message = _OUT_OF_MEMORY if is_out_of_memory(error) else _TORCHVISION_MISMATCH
        print(MESSAGE_PREFIXES[1] + message, file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print(MESSAGE_PREFIXES[1] + "interrupted", file=sys.stderr)
        raise SystemExit(130) from None
