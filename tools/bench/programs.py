"""Other libraries' jobs on a pool of two workers, with the pool's start."""

import concurrent.futures
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import Case, Figures
from services import WORKERS, end_lokys_workers

import shmstage


def grid_search(is_ours: bool) -> Callable[[], object]:
    import joblib
    from sklearn import datasets, model_selection, svm

    def run() -> None:
        with joblib.parallel_config(backend="shmstage" if is_ours else "loky"):
            search.fit(*digits)

    shmstage.joblib.register()
    digits, grid = datasets.load_digits(return_X_y=True), {"C": [0.1, 1, 10, 100], "gamma": [1e-2, 1e-3, 1e-4]}
    search = model_selection.GridSearchCV(svm.SVC(), grid, n_jobs=WORKERS)
    return run


def dask(is_ours: bool) -> Callable[[], object]:
    import dask.array

    def run() -> None:
        with (shmstage if is_ours else concurrent.futures).ProcessPoolExecutor(WORKERS) as executor:
            (values - values.mean(axis=0)).compute(scheduler=executor)

    values = dask.array.random.default_rng(0).random((4000, 2000), chunks=(500, 500))
    return run


def scipy(is_ours: bool) -> Callable[[], object]:
    from scipy.optimize import differential_evolution, rosen

    def run() -> None:
        with (shmstage if is_ours else multiprocessing).Pool(WORKERS) as pool:
            differential_evolution(rosen, [(0, 2)] * 5, workers=pool.map, updating="deferred", rng=1, maxiter=200)

    return run


def timed(prepare: Callable[[bool], Any], is_ours: bool) -> Figures:
    run, start = prepare(is_ours), time.monotonic()
    run()
    seconds = time.monotonic() - start
    end_lokys_workers()
    return {"s": seconds}


CASES = {
    f"program-{job.__name__}": Case(
        title, {"shmstage": partial(timed, job, True), peer: partial(timed, job, False)}, lower_is_better=True
    )
    for job, title, peer in (
        (grid_search, "scikit-learn's GridSearchCV", "loky"),
        (scipy, "SciPy's differential evolution", "multiprocessing"),
        (dask, "dask, centring an array", "concurrent.futures"),
    )
}
