"""The wheel holds every source file, and the demo runs from it, away from the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.deployed import Command

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def sources():
    folders = [f for f in ROOT.iterdir() if f.is_dir() and not f.name.startswith(".")]
    others = {"build", "dist", "docs", "examples", "tests"}
    files = [*ROOT.iterdir(), *(p for f in folders if f.name not in others for p in f.rglob("*"))]
    kinds = {".py", ".pyi", ".html", ".css", ".js", ".c", ".h", ".proto", ".typed"}
    return {str(file.relative_to(ROOT)) for file in files if file.suffix in kinds}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, sources):
    copy = tmp_path_factory.mktemp("checkout")
    for name in [*sources, "pyproject.toml", "README.md"]:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", copy / "dist", copy]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel, sources):
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"kvspan/{name}" for name in sources}


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    site = tmp_path / "site"
    wheel.extractall(site)
    environment = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "", "COLUMNS": "120"}
    with Command(tmp_path, "demo", **environment) as demo:
        assert demo.finish() == 0, demo.output
    assert "Rayleigh scattering" in demo.output
    assert re.search(r"prefill .* ms +35 tokens on prefill-0", demo.output)
    assert re.search(r"transfer .* ms +over nixl, by group: full 806,400 bytes", demo.output)
    # Only what was imported from there has left its bytecode, the actors' modules included.
    assert list(site.glob("kvspan/transfer/transport/__pycache__/nixl.*"))
