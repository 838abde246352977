"""Distance to the real data by model calls: `python -m benchmarks.distribution`.

The distance is TorchMetrics' Frechet distance. Its features are a sample's own numbers together
with those of a fixed random ReLU layer, so that it sees more than means and covariances.
"""

import torch
from torchmetrics.image.fid import FrechetInceptionDistance

from benchmarks import small_models
from benchmarks.accuracy import CALIBRATED
from benchmarks.peers import peers
from benchmarks.problems import PROBLEMS, calibrated, tasks
from benchmarks.tables import show
from fewstep.comparison.contenders import entries

SAMPLES = {"flow-1": 1024, "flow-4": 1024, "policy": 4096}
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
    generator = torch.Generator().manual_seed(3)
    if name == "policy":  # for the very tasks that it is asked to do
        real = small_models.motions(20_480, generator, tasks().repeat(80, 1))[0]
    else:
        real = small_models.digits(20_000, generator)[0]

    def measured(label, setting, nfe):
        entry = next(e for e in entries(subject, {label: setting}, [nfe]) if e.nfe == nfe)
        batches = subject.batches(range(SAMPLES[name]))
        return distance(real, torch.cat([torch.tensor(entry.solve(b)[0]) for b in batches]))

    rows = {}
    for nfe in BUDGETS:
        tuned = calibrated(name, budgets=next(pair for pair in CALIBRATED if nfe in pair))
        for label, setting in (
            peers(problem, nfe) | {"`auto`": "auto", "calibrated": tuned}
        ).items():
            try:
                rows.setdefault(label, []).append(f"{measured(label, setting, nfe):.4g}")
            except (IndexError, AssertionError):  # diffusers, where Karras times collide
                rows[label].append("fails")
    show(f"{name}: Frechet distance", ["sampler", *BUDGETS], [[k, *v] for k, v in rows.items()])
    print(f"\nConverged: {measured('converged', ('auto', 'bell'), 60):.4g}")


if __name__ == "__main__":
    for problem_name in SAMPLES:
        report(problem_name)
