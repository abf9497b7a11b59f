"""Runs notebooks from top to bottom, and fails if a cell does."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parent


def execute(path: Path, store: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        client = nbclient.NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        # A folder of its own, so that the user's tuning records neither affect the outputs nor change.
        client.execute(cwd=FOLDER, env=os.environ | {"JAXGEMM_CACHE_DIR": scratch})
    if store:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all in this folder")
    parser.add_argument("--store", action="store_true", help="keep the new outputs in the notebooks")
    args = parser.parse_args()
    for path in args.notebooks or sorted(FOLDER.glob("*.ipynb")):
        start = time.perf_counter()
        execute(path, args.store)
        print(f"{path.name} ran in {time.perf_counter() - start:.0f} s")
