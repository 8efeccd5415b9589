"""An explorer as a reader meets it: JupyterLab in a real browser, with a live kernel."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.book.browser import PATIENCE, new_page, open_browser

nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[2]
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # keep off-screen cells in the page
}
SCRUBBER = """
import tempfile
from tinyengine import LLM, trace, viz
from tinyengine.models.toy import save_toy_model

with tempfile.TemporaryDirectory() as folder:
    llm = LLM(save_toy_model(folder), device="cpu", dtype="float64", block_size=4, num_blocks=19)
    with trace.record(llm) as run:
        llm.generate([[1, 2, 3]], max_tokens=17, ignore_eos=True, use_tqdm=False)
viz.window_scrubber(run)
"""


def private_environment(folder):
    """Keep Jupyter away from the user's own settings, and its kernel on this Python."""
    for name, settings in LAB_SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    return os.environ | {
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTER_TOKEN": secrets.token_hex(24),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONPATH": str(ROOT),
    }


@contextlib.contextmanager
def jupyter_lab(folder):
    """Serve `folder / "book"` on loopback. Yields a function from a notebook's name to its URL."""
    env, log = private_environment(folder), folder / "jupyter.log"
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
        f"--config={ROOT / 'book/jupyter_config.py'}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    with log.open("w") as out:
        server = subprocess.Popen(
            command, cwd=folder / "book", env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in log.read_text():
            assert server.poll() is None, "JupyterLab exited"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        (info,) = (folder / "runtime").glob("jpserver-*.json")
        port = json.loads(info.read_text())["port"]
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={env['JUPYTER_TOKEN']}"
    finally:
        server.terminate()  # it shuts its kernels down at once, but can then linger
        try:
            server.wait(3)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        print(log.read_text())  # pytest shows it after a failure


def choose(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def open_and_run(page, url):
    page.goto(url)
    page.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for()
    choose(page, "Run", "Run All Cells")
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")
    page.get_by_role("button", name="Play", exact=True).or_(errors).first.wait_for()
    assert errors.all_inner_texts() == []


def wait_for_step(page, number):
    page.get_by_alt_text(f"Step {number} of 16 ").wait_for()
    page.locator(".widget-readout").get_by_text(str(number), exact=True).wait_for()


def use_the_buttons_and_keys(page):
    scrubber = page.locator(".widget-vbox")
    for button, step in (("Next", 2), ("Next", 3), ("Previous", 2)):
        scrubber.get_by_role("button", name=button).click()
        wait_for_step(page, step)

    track = scrubber.locator(".noUi-base")
    track.click(position={"x": track.bounding_box()["width"] * 11 / 15, "y": 1})
    wait_for_step(page, 12)
    for key, step in (("ArrowRight", 13), ("ArrowRight", 14), ("ArrowLeft", 13)):
        page.keyboard.press(key)
        wait_for_step(page, step)
    assert page.locator(".jp-Cell.jp-mod-active .widget-vbox").count() == 1

    play = scrubber.get_by_role("button", name="Play")
    play.click()
    wait_for_step(page, 16)
    play.wait_for()  # at the end, it stops by itself


def save_and_reopen(page):
    """With the kernel shut down, so that the widgets are gone."""
    with page.expect_response(lambda r: r.request.method == "PUT" and "/contents/" in r.url):
        choose(page, "File", "Save Notebook")
    with page.expect_response(lambda r: r.request.method == "DELETE" and "/sessions/" in r.url):
        choose(page, "Kernel", "Shut Down Kernel")
    page.reload()


@pytest.mark.slow
def test_the_scrubber_follows_buttons_and_keys_and_reopens_as_its_picture(tmp_path):
    """One test, because starting JupyterLab and a kernel takes most of the time."""
    cells = [nbformat.v4.new_code_cell(SCRUBBER), nbformat.v4.new_markdown_cell("The next cell")]
    kernel = {"kernelspec": {"display_name": "Python 3", "name": "python3"}}
    path = tmp_path / "book" / "scrubber.ipynb"
    path.parent.mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)

    with open_browser() as browser, jupyter_lab(tmp_path) as url, new_page(browser) as page:
        open_and_run(page, url(path.name))
        use_the_buttons_and_keys(page)

        save_and_reopen(page)
        still = page.locator(".jp-RenderedImage img")
        still.or_(page.get_by_text("Error displaying widget")).first.wait_for()
        assert still.count() == 1
        assert still.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
