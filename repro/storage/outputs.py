"""Protects the top-level files of a run's directory from being overwritten or deleted.

`work/published/NAME.json` has the SHA-256 of each file that ddim-repro wrote, and the paths under
`work/` that it was made from. A file is replaceable if its hash matches and those paths exist. Any
other file is moved to a new `backup-N` directory.
"""

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from repro.storage.files import hash_file, read_optional_record, write_record


def list_published_names(output_directory: Path) -> list[str]:
    return sorted(path.stem for path in output_directory.glob("work/published/[!.]*.json"))


def remove_outputs(output_directory: Path, names: Sequence[str]) -> None:
    _print_backups(_move_to_backup(output_directory, names))
    for name in names:
        (output_directory / name).unlink(missing_ok=True)
        _get_record_path(output_directory / name).unlink(missing_ok=True)


@contextmanager
def replace_outputs(
    output_directory: Path, names: Sequence[str], dependencies: Sequence[str] = ()
) -> Iterator[None]:
    """Let the body overwrite or delete `names`, and record the files that it leaves."""
    backups = _move_to_backup(output_directory, names)
    try:
        yield
    except BaseException:
        for path in [path for path in backups if not os.path.lexists(path)]:
            _restore_backup(path, backups.pop(path))
        raise
    else:
        for path in filter(Path.is_file, (output_directory / name for name in names)):
            if path in backups and filecmp.cmp(path, backups[path], shallow=False):
                _restore_backup(path, backups.pop(path))
            if (output_directory / "work" / "plans").is_dir():
                record = {"sha256": hash_file(path), "dependencies": dependencies}
                write_record(_get_record_path(path), record)
    finally:
        _print_backups(backups)


def _get_record_path(path: Path) -> Path:
    return path.parent / "work" / "published" / f"{path.name}.json"


def _is_replaceable(path: Path) -> bool:
    record = read_optional_record(_get_record_path(path))
    return (
        path.is_file()
        and not path.is_symlink()
        and record.get("sha256") == hash_file(path)
        and all((path.parent / "work" / name).exists() for name in record["dependencies"])
    )


def _move_to_backup(output_directory: Path, names: Iterable[str]) -> dict[Path, Path]:
    """Return the new path of each file that was moved."""
    paths = [output_directory / name for name in dict.fromkeys(names)]
    paths = [path for path in paths if os.path.lexists(path) and not _is_replaceable(path)]
    if not paths:
        return {}
    for index in count(1):
        with suppress(FileExistsError):
            (backup_directory := output_directory / f"backup-{index}").mkdir()
            break
    return {path: path.rename(backup_directory / path.name) for path in paths}


def _restore_backup(path: Path, backup: Path) -> None:
    backup.replace(path)
    if not any(backup.parent.iterdir()):
        backup.parent.rmdir()


def _print_backups(backups: dict[Path, Path]) -> None:
    if paths := list(backups.values()):
        names = ", ".join(path.name for path in paths)
        print(
            f"Moved files that ddim-repro cannot remake to {paths[0].parent}: {names}", flush=True
        )
