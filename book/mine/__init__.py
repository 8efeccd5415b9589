"""Your engine. `mine.ch03` is the cells tagged `engine` in chapter 3, as it was last saved.

A kernel imports a chapter once. After editing one, save it and restart the later one's kernel.
"""

import json
import linecache
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

BOOK = Path(__file__).resolve().parents[1]


def notebooks():
    """Each chapter's file, by the name of its module."""
    return {f"ch{path.name[:2]}": path for path in sorted(BOOK.glob("[0-9][0-9]_*.ipynb"))}


def engine_cells(text):
    """The source of a notebook's tagged cells, by their number among its code cells."""
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    tagged = ((n, c) for n, c in enumerate(code, 1) if "engine" in c["metadata"].get("tags", ()))
    return {number: "".join(cell["source"]) + "\n" for number, cell in tagged}


class ChapterImporter:
    def find_spec(self, name, path=None, target=None):
        package, _, chapter = name.partition(".")
        if package == __name__ and chapter in notebooks():
            return ModuleSpec(name, self, origin=notebooks()[chapter].name)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        notebook, lines = module.__spec__.origin, []
        # `inspect` finds a function's source by its cell, and a class's by its module.
        module.__file__ = f"{notebook}, engine cells"
        linecache.cache[module.__file__] = (0, None, lines, module.__file__)
        for number, source in engine_cells((BOOK / notebook).read_bytes()).items():
            name, before = f"{notebook}, cell [{number}]", list(vars(module).values())
            linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
            exec(compile(source, name, "exec"), vars(module))
            for new in vars(module).values():  # from Python 3.13, a class knows its first line
                is_ours = isinstance(new, type) and new.__module__ == module.__name__
                if (
                    is_ours
                    and hasattr(new, "__firstlineno__")
                    and all(new is not o for o in before)
                ):
                    new.__firstlineno__ += len(lines)
            lines += source.splitlines(keepends=True)


sys.meta_path.append(ChapterImporter())
