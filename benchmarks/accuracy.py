"""Error by model calls: `python -m benchmarks.accuracy [cifar|flow-1|flow-4|policy ...]`.

Converged samples, calibrations and runs are cached, so a second run only prints.
"""

import sys

import fewstep
from benchmarks.peers import peers
from benchmarks.problems import PROBLEMS, calibrated
from benchmarks.small_models import CACHE
from benchmarks.tables import show
from fewstep.metrics import calls_to_reach

BUDGETS = (4, 5, 8, 10, 16, 20)
CALIBRATED = ((4, 8), (5, 10))
METHODS = ("bands", "residual", "dpm-v3")


def measured(problem, solvers, nfe):
    return fewstep.compare(
        problem.subject,
        nfe=nfe,
        solvers=solvers,
        samples=problem.samples,
        reference_nfe=200,
        cache=CACHE,
        progress=False,
    )


def curves(problem, solvers_at, budgets):
    errors = {}
    for nfe in budgets:
        comparison = measured(problem, solvers_at(nfe), nfe)
        for result in comparison.results:
            errors.setdefault(result.name, {})[result.nfe] = result.error
    return errors, comparison


def report(name, methods=METHODS):
    problem = PROBLEMS[name]()
    errors, comparison = curves(problem, lambda nfe: peers(problem, nfe), BUDGETS)
    best = {nfe: min(curve.get(nfe, 1e9) for curve in errors.values()) for nfe in BUDGETS}
    errors["**best peer**"] = best
    errors |= curves(problem, lambda nfe: {"**`auto`**": "auto"}, BUDGETS)[0]
    costs = []
    for method in methods:
        for budgets in CALIBRATED:
            tuned = calibrated(name, method, budgets)
            label = f"**calibrated, `{method}`**"
            own = {r.nfe: r.error for r in measured(problem, {label: tuned}, budgets).results}
            errors.setdefault(label, {}).update(own)
            for nfe, error in own.items():
                calls = calls_to_reach(best, error)
                payback = f"{tuned.evaluations / (calls - nfe):,.0f}" if calls > nfe else "never"
                costs.append(
                    [
                        f"`{method}`" + ("" if tuned.scores[nfe].fitted else " (lost to `auto`)"),
                        nfe,
                        f"{calls:.1f}{'+' * (error < best[BUDGETS[-1]])}",
                        f"{tuned.evaluations:,}",
                        payback,
                    ]
                )
    rows = [
        [label, *(f"{curve[nfe]:.4f}" if nfe in curve else "" for nfe in BUDGETS)]
        for label, curve in errors.items()
    ]
    show(f"{name}: error by calls", ["sampler", *BUDGETS], rows)
    print(f"\n{comparison.convergence}")
    header = ["method", "calls", "the best peer needs", "evaluations", "pays off after (samples)"]
    show(f"{name}: calibration", header, sorted(costs, key=lambda row: (row[0][:4], row[1])))


if __name__ == "__main__":
    for problem_name in sys.argv[1:] or PROBLEMS:
        report(problem_name)
