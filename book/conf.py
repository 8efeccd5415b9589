"""The static site: `sphinx-build -W book site`. It shows stored outputs, and needs no network."""

import base64
import hashlib
from pathlib import Path

import nbformat
from docutils import nodes

project = html_title = "tinyengine"
author = "the tinyengine project"
extensions = ["myst_nb"]
exclude_patterns = ["**/.ipynb_checkpoints", ".ipynb_checkpoints", "support", "solutions"]

nb_execution_mode = "off"
nb_ipywidgets_js: dict[str, dict[str, str]] = {}
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]
myst_heading_anchors = 3

html_theme = "sphinx_book_theme"
html_show_copyright = False
html_copy_source = False
html_theme_options = {"use_download_button": False, "navbar_persistent": []}
html_static_path = ["static"]
html_css_files = ["book.css"]
html_context = {"default_mode": "light"}  # the figures have white backgrounds


def label_pictures(app, doctree, docname):
    """Give each picture its output's alt text and width, which myst-nb does not pass on."""
    source = Path(app.env.doc2path(docname))
    cells = nbformat.read(source, as_version=4).cells if source.suffix == ".ipynb" else []
    labels = {  # myst-nb names a picture's file after its hash
        hashlib.sha256(base64.b64decode(out.data["image/png"])).hexdigest(): out.metadata
        for cell in cells
        for out in cell.get("outputs", [])
        if "image/png" in out.get("data", {})
    }
    for image in doctree.findall(nodes.image):
        label = labels[Path(image["uri"]).stem]["image/png"]
        image["alt"], image["width"] = label["alt"], f"{label['width']}px"


def setup(app):
    app.connect("doctree-resolved", label_pictures)
