"""Write the engine that the chapters build as a folder of plain Python.

python book/export.py my_engine
python my_engine/main.py "The capital of France is"
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

from mine import engine_cells, notebooks

MAIN = Path(__file__).with_name("export_main.py")
RECEIPT = ".exported.json"  # a digest of each file as it was written


def engine_files() -> dict[str, bytes]:
    files = {"main.py": MAIN.read_bytes(), "mine/__init__.py": b""}
    for module, path in notebooks().items():
        if cells := engine_cells(path.read_bytes()):
            header = f'"""The engine cells of {path.name}."""\n\n'
            files[f"mine/{module}.py"] = (header + "\n\n".join(cells.values())).encode()
    return files


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def export(folder: Path) -> None:
    """It replaces only what an earlier export wrote, and nobody has changed since."""
    files, receipt = engine_files(), folder / RECEIPT
    if folder.exists() and not receipt.is_file() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and is not an earlier export; name a new folder")
    written = json.loads(receipt.read_bytes())["files"] if receipt.exists() else {}
    for name in files:
        path = folder / name
        if path.exists() and digest(path.read_bytes()) != written.get(name):
            raise FileExistsError(f"{path} has changes of yours; move it, or name a new folder")
    (folder / "mine").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    written |= {name: digest(content) for name, content in files.items()}
    receipt.write_text(json.dumps({"version": 1, "files": written}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, or that of an earlier export")
    folder = parser.parse_args().folder
    try:
        export(folder)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f'Your engine is in {folder}. Try: python {folder / "main.py"} "Once upon a time"')
