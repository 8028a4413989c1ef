"""Records the current source hashes in released.json. Run tests/test_revisions.py afterwards."""

import argparse

from repro.core.errors import exit_on_failure
from repro.revisions import ENTRY_POINTS, RELEASED_PATH, hash_component
from repro.storage.files import read_record, write_record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m repro.revisions", description=__doc__)
    parser.add_argument(
        "--increment",
        nargs="+",
        default=[],
        choices=ENTRY_POINTS,
        help="components whose results have changed; the others keep their revision",
    )
    incremented = parser.parse_args().increment
    previous, released = read_record(RELEASED_PATH), {}
    for component in ENTRY_POINTS:
        revision = previous.get(component, {}).get("revision", 1)
        if component in incremented:
            revision += 1
        released[component] = {"revision": revision, "source_hash": hash_component(component)}
        if released[component] != previous.get(component):
            print(f"{component}: {released[component]['source_hash']} is revision {revision}")
    write_record(RELEASED_PATH, released)


if __name__ == "__main__":
    with exit_on_failure():
        main()
