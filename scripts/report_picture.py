"""Remakes docs/report.png: PYTHONPATH=tests python scripts/report_picture.py [FILE.html]

It runs a copy of the example suite on the CPU, with some training and one real bug added.
With a file's name, the page is kept there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.browser import chromium

ROOT = Path(__file__).parents[1]
ADDED_TESTS = """\
import pytest
import torch
import torch.distributed as dist


@pytest.mark.parametrize("layers", [1, 2, 4])
@pytest.mark.parametrize("width", [32, 64, 96, 128])
def test_encoder(layers, width):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers)
    optimizer, tokens, losses = torch.optim.Adam(model.parameters()), torch.randn(16, 32, width), []
    for _ in range(60):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(tokens), tokens.flip(2))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


@pytest.mark.ranks(2)
def test_mean_loss_reaches_every_rank(rank, world_size):
    loss = torch.tensor(float(rank + 1))
    dist.reduce(loss, dst=0)
    assert loss.item() / world_size == 1.5
"""
MOST_HEIGHT = 1240


def run_examples(folder):
    shutil.copytree(ROOT / "examples", folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    (folder / "test_training.py").write_text(ADDED_TESTS)
    command = [sys.executable, "-m", "pytest", "--muster-html=report.html"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        # The project's own tests need many plugins, which the examples do not.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p muster --muster-share=off",
    }
    for _ in range(2):  # The second run has a history, as most runs do.
        ended = subprocess.run(command, cwd=folder, env=environment)
        assert ended.returncode == 1, "the added test should fail"
    return folder / "report.html"


with tempfile.TemporaryDirectory() as temporary:
    page = run_examples(Path(temporary, "examples"))
    if sys.argv[1:]:
        shutil.copy(page, sys.argv[1])
    with chromium() as browser:
        browser.open(page, height=MOST_HEIGHT)
        assert browser.texts("#filters .failed") == ["1 failed"]
        end = browser.run("return document.querySelector('#failures pre').getBoundingClientRect()")
        browser.open(page, height=min(MOST_HEIGHT, round(end["bottom"]) + 12))
        shown = browser.run("return document.body.innerText")
        assert not any(path in shown for path in (temporary, sys.prefix, str(ROOT))), shown
        browser.driver.save_screenshot(ROOT / "docs/report.png")
        assert not (complaints := browser.complaints()), complaints
