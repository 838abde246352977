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

REFERENCE_NFE = 120
BUDGETS = (4, 5, 8, 10, 16, 20)
CALIBRATED = ((4, 8), (5, 10))
METHODS = ("bands", "residual", "dpm-v3")


def measured(problem, solvers, nfe):
    return fewstep.compare(
        problem.subject,
        nfe=nfe,
        solvers=solvers,
        samples=problem.samples,
        reference_nfe=REFERENCE_NFE,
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


def report(name):
    problem = PROBLEMS[name]()
    errors, comparison = curves(problem, lambda nfe: peers(problem, nfe), BUDGETS)
    best = {nfe: min(curve.get(nfe, 1e9) for curve in errors.values()) for nfe in BUDGETS}
    errors["**best peer**"] = best
    errors |= curves(problem, lambda nfe: {"**`auto`**": "auto"}, BUDGETS)[0]
    rows = [
        [label, *(f"{curve[nfe]:.4f}" if nfe in curve else "fails" for nfe in BUDGETS)]
        for label, curve in errors.items()
    ]
    show(f"{name}: error by calls", ["sampler", *BUDGETS], rows)
    print(f"\n{comparison.convergence}")
    rows = [
        row for method in METHODS for row in sorted(calibration_rows(name, problem, method, best))
    ]
    header = ["method", "calls", "error", "the best peer needs", "evaluations", "pays off after"]
    show(f"{name}: calibration", header, rows)


def calibration_rows(name, problem, method, best):
    for budgets in CALIBRATED:
        tuned = calibrated(name, method, budgets)
        cost = f"{tuned.evaluations:,}"
        for result in measured(problem, tuned, budgets).results:
            nfe, score = result.nfe, tuned.scores[result.nfe]
            if not score.fitted:
                loss = f"lost to `auto`: {score.fit_error:.4f} to {score.default_error:.4f}"
                yield [f"`{method}`", nfe, loss, "", cost, "never"]
                continue
            calls = calls_to_reach(best, result.error)
            needs = f"{calls:.1f}" if result.error >= best[BUDGETS[-1]] else f"over {calls}"
            payback = f"{tuned.evaluations / (calls - nfe):,.0f}" if calls > nfe else "never"
            yield [f"`{method}`", nfe, f"{result.error:.4f}", needs, cost, payback]


if __name__ == "__main__":
    for problem_name in sys.argv[1:] or PROBLEMS:
        report(problem_name)
