"""List every section for `static/search.js`. Sphinx's own search finds whole pages."""

import json

from docutils import nodes
from sphinx import addnodes

GLOSSARY = "docs/glossary"


def own_text(node):
    """The words under a node, without its heading, its subsections and its cells' outputs."""
    if isinstance(node, nodes.paragraph | nodes.literal_block):
        return " ".join(node.astext().split())
    if isinstance(node, nodes.Text) or node.get("nb_element") == "cell_code_output":
        return ""
    parts = [own_text(child) for child in node.children if not isinstance(child, nodes.section)]
    return " ".join(filter(None, parts))


def sections(env, docname):
    for section in env.get_doctree(docname).findall(nodes.section):
        entry = {
            "page": docname,
            "pageTitle": env.titles[docname].astext(),
            "anchor": section["ids"][0],
            "title": section[0].astext(),
            "text": own_text(section),
        }
        if docname == GLOSSARY and isinstance(section.parent, nodes.section):
            # An entry's first link to another page says where its term is taught.
            links = section.findall(addnodes.pending_xref)
            pages = (link["reftarget"] for link in links if link["refdomain"] == "doc")
            entry["taughtIn"] = next(pages, None)
        yield entry


def write_sections(app, error):
    if not error:
        found = [entry for name in sorted(app.env.found_docs) for entry in sections(app.env, name)]
        # A script and not JSON, which a page opened from a file may not fetch.
        script = f"const SECTIONS = {json.dumps(found)};"
        (app.outdir / "sections.js").write_text(script, encoding="utf-8")


def setup(app):
    app.connect("build-finished", write_sections)
    return {"parallel_read_safe": True}
