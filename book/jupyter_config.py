"""Settings for `jupyter lab --config book/jupyter_config.py`, which `make book` runs."""

WIDGET = "application/vnd.jupyter.widget-view+json"


def save_stills(model, **_):
    """Save an explorer as its picture. A widget dies with its kernel, and reopens as an error."""
    if model["type"] == "notebook":
        for cell in model["content"]["cells"]:
            for output in cell.get("outputs", []):
                if "image/png" in output.get("data", {}):
                    output["data"].pop(WIDGET, None)


c = get_config()  # noqa: F821
c.ContentsManager.pre_save_hook = save_stills
