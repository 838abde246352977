"""Distance to the real data by model calls: `python -m benchmarks.distribution`.

The distance is TorchMetrics' Frechet distance. Its features are a sample's own numbers together
with those of a fixed random ReLU layer, so that it sees more than means and covariances.
"""

import torch
from torchmetrics.image.fid import FrechetInceptionDistance

from benchmarks import small_models
from benchmarks.accuracy import CALIBRATED
from benchmarks.peers import peers
from benchmarks.problems import PROBLEMS, calibrated
from benchmarks.tables import show
from fewstep.comparison.contenders import entries

SAMPLES = 1024
BUDGETS = (4, 5, 8, 10)


class Features(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.num_features = size + 128
        self.weight = torch.randn(size, 128, generator=torch.Generator().manual_seed(0)) / size**0.5

    def forward(self, x):
        x = x.flatten(1)
        return torch.cat([x, 2 * (x @ self.weight).relu()], dim=1)


def distance(real, samples):
    metric = FrechetInceptionDistance(Features(real[0].numel()))
    metric.update(real, real=True)
    metric.update(samples, real=False)
    return float(metric.compute())


def report(name):
    problem = PROBLEMS[name]()
    subject = problem.subject
    examples = small_models.motions if name == "policy" else small_models.digits
    real = examples(20_000, torch.Generator().manual_seed(3))[0]

    def measured(label, setting, nfe):
        entry = next(e for e in entries(subject, {label: setting}, [nfe]) if e.nfe == nfe)
        batches = subject.batches(range(SAMPLES))
        return distance(real, torch.cat([torch.tensor(entry.solve(b)[0]) for b in batches]))

    rows = {}
    for nfe in BUDGETS:
        tuned = calibrated(name, budgets=next(pair for pair in CALIBRATED if nfe in pair))
        for label, setting in (
            peers(problem, nfe) | {"`auto`": "auto", "calibrated": tuned}
        ).items():
            try:
                rows.setdefault(label, []).append(f"{measured(label, setting, nfe):.3f}")
            except (IndexError, AssertionError):  # diffusers, where Karras times collide
                rows[label].append("fails")
    show(f"{name}: Frechet distance", ["sampler", *BUDGETS], [[k, *v] for k, v in rows.items()])
    print(f"\nConverged: {measured('converged', ('auto', 'bell'), 60):.3f}")


if __name__ == "__main__":
    for problem_name in ("flow-1", "flow-4", "policy"):
        report(problem_name)
