"""Give the notebooks' pictures their alt text and width, and the explorers their frames."""

import base64
import hashlib
import html
import json
import shutil
from collections import defaultdict
from pathlib import Path

import frames
import nbformat
from docutils import nodes
from sphinx.util import logging

logger = logging.getLogger(__name__)


def copy_frames(app, path, count):
    """The chapter's explorers, each with the address of its frames; or None for each."""
    explorers = frames.load(path) or []
    if len(explorers) != count:
        remedy = "rebuild.py" if explorers else "frames.py"
        message = f"the explorers' frames do not match it: run python book/{remedy} {path.name[:2]}"
        logger.warning(message, location=f"book/{path.stem}")
        return [None] * count
    if explorers:
        folder = app.outdir / "_frames" / path.stem
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(frames.FRAMES / path.stem, folder, ignore=shutil.ignore_patterns("*.json"))
    return [explorer | {"folder": f"../_frames/{path.stem}/"} for explorer in explorers]


def dress_pictures(app, doctree, docname):
    path = Path(app.env.doc2path(docname))
    if path.suffix != ".ipynb":
        return
    cells = nbformat.read(path, as_version=4).cells
    outputs = [o for c in cells for o in c.get("outputs", []) if "image/png" in o.get("data", {})]
    explorers = iter(copy_frames(app, path, sum(map(frames.is_explorer, outputs))))
    by_name = defaultdict(list)  # myst-nb names a picture's file after its hash
    for output in outputs:
        name = hashlib.sha256(base64.b64decode(output.data["image/png"])).hexdigest()
        explorer = next(explorers) if frames.is_explorer(output) else None
        by_name[name].append((output.metadata.get("image/png", {}), explorer))

    for image in list(doctree.findall(nodes.image)):
        if found := by_name[Path(image["uri"]).stem]:
            label, explorer = found.pop(0)
            if "alt" not in label:
                logger.warning("a picture has no alt text: use viz.picture", location=docname)
                continue
            image["alt"] = label["alt"]
            data = f' data-explorer="{html.escape(json.dumps(explorer))}"' if explorer else ""
            start = f'<div class="picture" style="--width: {label["width"]}px"{data}>'
            before, after = (nodes.raw("", text, format="html") for text in (start, "</div>"))
            index = image.parent.index(image)
            image.parent[index : index + 1] = [before, image, after]


def setup(app):
    app.connect("doctree-resolved", dress_pictures)
    return {"parallel_read_safe": True}
