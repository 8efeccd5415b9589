"""The static site: `sphinx-build -W book site`. It shows stored outputs, and needs no network."""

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
html_theme_options = {"use_download_button": False}
html_context = {"default_mode": "light"}  # the figures have white backgrounds
