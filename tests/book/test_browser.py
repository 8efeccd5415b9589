"""The book as a reader meets it: JupyterLab in a real browser, with a live kernel."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds for any one condition; only a failing test waits this long
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # keep off-screen cells in the page
}


def unavailable(reason):
    """A reader may have no browser. CI must, or this test would stop running unnoticed."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextlib.contextmanager
def browser_page():
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        unavailable(f"needs one of these browsers on PATH: {', '.join(BROWSERS)}")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("needs playwright, from the test extra")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=OFFLINE_FLAGS, timeout=PATIENCE * 1000
        )
        with contextlib.closing(browser):
            page = browser.new_page(viewport={"width": 1400, "height": 1100})
            page.set_default_timeout(PATIENCE * 1000)
            yield page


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
    """Serve a copy of the book on loopback. Yields a function from a notebook's name to its URL."""
    shutil.copytree(ROOT / "book", folder / "book", ignore=shutil.ignore_patterns("__pycache__"))
    env, log = private_environment(folder), folder / "jupyter.log"
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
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
        server.terminate()  # it shuts its kernels down first
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        print(log.read_text())  # pytest shows it after a failure


def run_notebook(page, url, path):
    """Clear a notebook, so that no stored output can pass for a live one; then open and run it."""
    notebook = json.loads(path.read_text(encoding="utf-8"))
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    path.write_text(json.dumps(notebook), encoding="utf-8")

    page.goto(url(path.name))
    dialog = page.locator(".jp-Dialog")  # such as "Select Kernel", if the notebook names none
    page.locator("#jp-main-statusbar").get_by_text("| Idle").or_(dialog).first.wait_for()
    assert dialog.all_inner_texts() == []
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    last_cell = page.locator(".jp-InputPrompt", has_text=f"[{len(cells)}]:")
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")
    last_cell.or_(errors).first.wait_for(state="attached")
    assert errors.all_inner_texts() == []


def test_the_scrubber_of_chapter_7_moves_its_picture(tmp_path):
    with browser_page() as page, jupyter_lab(tmp_path) as url:
        run_notebook(page, url, tmp_path / "book" / "07_mega_step.ipynb")
        assert "Hash: 358245438" in "".join(page.locator(".jp-OutputArea").all_text_contents())

        scrubber = page.locator(".widget-vbox", has_text="window step").first
        picture, readout = scrubber.locator("img"), scrubber.locator(".widget-readout")
        alt, pixels = picture.get_attribute("alt"), picture.screenshot()
        step = int(readout.inner_text())

        scrubber.get_by_role("slider").press("ArrowRight")
        scrubber.get_by_alt_text(alt, exact=True).wait_for(state="detached")
        assert int(readout.inner_text()) == step + 1
        assert f"step {step + 1} " in picture.get_attribute("alt").lower()
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        assert picture.screenshot() != pixels
