"""A link to a file or folder of the checkout leads to a page that shows it, as on GitHub."""

import html
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.util.osutil import relative_uri

SHOWN = {".py", ".js", ".css", ".toml", ".yml", ".cfg", ".txt", ".md", ""}


def page_name(root, path):
    return f"source/{path.relative_to(root).as_posix()}"


def link_sources(app, doctree):
    """MyST has made a download of each such file, and a broken reference of each folder."""
    root, docname = Path(app.srcdir), app.env.docname
    linked = vars(app.env).setdefault("linked_sources", {})[docname] = set()
    kinds = addnodes.download_reference | addnodes.pending_xref
    for link in list(doctree.findall(lambda node: isinstance(node, kinds))):
        target = link["reftarget"].partition("#")[0]
        path = ((root / docname).parent / target).resolve()
        if link.get("refdomain") == "doc" and link["reftarget"] == "README":
            page = app.config.root_doc  # the landing page stands in for it
        elif link.get("refdomain") or not target or root not in path.parents:
            continue
        elif path.exists() and path.suffix in SHOWN:
            linked.add(path)
            page = page_name(root, path)
        else:
            continue
        uri = relative_uri(f"{docname}.html", f"{page}.html")
        link.replace_self(nodes.reference("", "", *link.children, refuri=uri, internal=True))


def source_pages(app):
    root, done = Path(app.srcdir), set()
    waiting = set().union(*app.env.linked_sources.values())
    while waiting:
        done.add(path := waiting.pop())
        if path.is_dir():
            inside = [p for p in sorted(path.iterdir()) if p.suffix in SHOWN]
            inside = [p for p in inside if not p.name.startswith((".", "__pycache__"))]
            waiting |= set(inside) - done
            names = [(html.escape(f"{path.name}/{p.name}"), html.escape(p.name)) for p in inside]
            items = "".join(f'<li><a href="{uri}.html">{name}</a></li>' for uri, name in names)
            body = f"<ul>{items}</ul>"
        else:
            language = "python" if path.suffix == ".py" else "text"
            code = app.builder.highlighter.highlight_block(path.read_text("utf-8"), language)
            body = f'<div class="highlight-{language}">{code}</div>'
        title = html.escape(path.relative_to(root).as_posix())
        context = {"title": title, "body": f"<h1>{title}</h1>{body}"}
        yield page_name(root, path), context, "page.html"


def setup(app):
    app.connect("doctree-read", link_sources, priority=400)  # before Sphinx collects downloads
    app.connect("html-collect-pages", source_pages)
