"""Runs the notebooks and saves their outputs: `python notebooks/refresh.py [NOTEBOOK...]`."""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from PIL import Image


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs, from this Python, in a temporary folder and on no port."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=os.path.join(folder, "kernel"),
        )
        client = NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
        # A backend chosen for scripts would leave the pictures out.
        env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client.execute(cwd=folder, env=env, cleanup_kc=True)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def shrink_pictures(notebook: nbformat.NotebookNode) -> None:
    """Give each picture a palette, which takes a third of the bytes."""
    for output in (x for cell in notebook.cells for x in cell.get("outputs", ())):
        if "image/png" in output.get("data", ()):
            picture = Image.open(io.BytesIO(base64.b64decode(output.data["image/png"])))
            small = io.BytesIO()
            picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png")
            output.data["image/png"] = base64.b64encode(small.getvalue()).decode()


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = executed(path)
        shrink_pictures(notebook)
        nbformat.write(notebook, path)
