"""Opens a page in headless Chromium."""

import html
import json
import re
import subprocess
import tempfile
from pathlib import Path

FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--hide-scrollbars"]
FLAGS += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def evaluate(page, script, width=1280):
    """What the function body `script` returns, once the page has loaded."""
    probe = f"""<script>addEventListener("load", () => {{
        const all = selector => [...document.querySelectorAll(selector)];
        const texts = selector => all(selector).map(element => element.textContent);
        document.body.dataset.result = JSON.stringify((() => {{ {script} }})());
    }})</script>"""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "page.html"
        copy.write_bytes(Path(page).read_bytes() + probe.encode())
        command = ["chromium", *FLAGS, f"--user-data-dir={folder}", f"--window-size={width},900"]
        dom = subprocess.run(
            [*command, "--dump-dom", copy.as_uri()], capture_output=True, text=True
        )
    result = re.search(r'<body data-result="([^"]*)"', dom.stdout)
    assert result, dom.stderr
    return json.loads(html.unescape(result[1]))
