"""The manual's examples run, and its tables and links match the code."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fewstep
from fewstep.grids import GRIDS
from tests.exact import SCHEDULES, SD_BETAS, Gaussian
from tests.pipelines import stable_diffusion

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


def examples(name):
    return re.findall(r"```python\n(.*?)```", text(name), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples(name, k_diffusion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, embedding = Gaussian().model(SCHEDULES["sd"], "noise"), torch.nn.Embedding(100, 2)
    alphas_cumprod = torch.tensor(np.cumprod(1 - SD_BETAS), dtype=torch.float32)
    given = {
        "model": model,
        "net": model.net,
        "betas": SD_BETAS,
        "noise": torch.randn(2, 3, 8, 8),
        "conditional_net": lambda x, t, labels: x.tanh() - labels.view(-1, 1, 1, 1) / 10,
        "pipe": stable_diffusion(),
        "policy": lambda x, t, seen: x + 0.01 * (embedding(t) + seen)[:, None],
        "observations": torch.randn(4, 2),
        "denoiser": k_diffusion.external.DiscreteEpsDDPMDenoiser(model.net, alphas_cumprod, False),
        "__name__": __name__,
    }
    for example in examples(name):
        exec(example, given)
    result = next((given[key] for key in ("image", "x") if key in given), None)
    assert given["comparison"].results if result is None else np.asarray(result).std() > 0


def test_the_tables_are_complete():
    rows = [line.split("|") for line in text("solvers.md").splitlines() if line.startswith("| `")]
    listed = {name: row[2].strip() for row in rows for name in re.findall("`(.*?)`", row[1])}
    assert set(GRIDS) <= set(listed)
    orders = {name: row[2].strip() for row in rows[::-1] for name in re.findall("`(.*?)`", row[1])}
    assert all(orders[name] == str(solver.order) for name, solver in fewstep.SOLVERS.items())
    assert [name for name in fewstep.__all__ if f"`{name}" not in text("api.md")] == []


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(name)):
        path = PAGES[name].parent / (target or name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [h.lower().replace(" ", "-").replace("`", "") for h in headings]
