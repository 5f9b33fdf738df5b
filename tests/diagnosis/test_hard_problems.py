"""Each hard problem gets its expected status and values. JAXML_SEEDS sets the number of seeds."""

import os
import warnings
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import Status
from jaxml.runtime.config import ExecutionMode

from .hard_problems import GENERATORS

SEED_COUNT = int(os.environ.get("JAXML_SEEDS", "3"))
CONFIGS = {
    "host": {"mode": ExecutionMode.HOST},
    "compiled": {"mode": ExecutionMode.COMPILED},
    "streamed": {"mode": ExecutionMode.HOST, "streaming_element_count": 0},
}


@pytest.fixture(params=CONFIGS)
def seeds(request, configure):
    """Select an execution path, and return its seeds. The slower paths take a third as many."""
    configure(**CONFIGS[request.param])
    return range(0, SEED_COUNT, 1 if request.param == "host" else 3)


def generate_problem(problem_id, seed):
    return GENERATORS[problem_id](np.random.default_rng([zlib.crc32(problem_id.encode()), seed]))


def flatten_values(values):
    return np.concatenate([np.ravel(value) for value in values.values()])


def iter_mismatches(problem, status, labels, params, se, loglik):
    """Yield a message for each difference between a result and the expected one in `problem`."""
    if status != problem.status:
        yield f"{Status(status)}, not {problem.status}"
    params, se = (dict(zip(labels, values, strict=True)) for values in (params, se))
    for label, expected in problem.params.items():
        standard_error = problem.se.get(label, np.nan)
        rtol, atol = (1e-15, 1e-4 * standard_error) if standard_error > 0 else (1e-5, 0)
        if not np.isclose(params[label], expected, rtol, atol, equal_nan=True):
            yield f"{label} is {params[label]}, not {expected}"
    for label, expected in problem.se.items():
        if not np.isclose(se[label], expected, 1e-3, 0, equal_nan=True):
            yield f"the standard error of {label} is {se[label]}, not {expected}"
    if problem.has_nonfinite_estimate and np.isfinite(list(params.values())).all():
        yield "every estimate is finite"
    if problem.loglik is not None and not np.isclose(
        loglik, problem.loglik, 0, problem.loglik_atol
    ):
        yield f"loglik is {loglik}, not {problem.loglik}"


@pytest.mark.parametrize("problem_id", GENERATORS)
def test_single_fit_matches_reference(problem_id, seeds):
    failures = []
    for seed in seeds:
        problem = generate_problem(problem_id, seed)
        with warnings.catch_warnings(
            record=True, action="always", category=jaxml.FitWarning
        ) as caught_warnings:
            fit = jaxml.fit(problem.model, *problem.data, init=problem.init)
        mismatches = [
            *iter_mismatches(
                problem,
                fit.status,
                fit.labels,
                flatten_values(fit.params),
                flatten_values(fit.se),
                fit.loglik,
            )
        ]
        if len(caught_warnings) != (not fit.converged):
            mismatches.append(f"{len(caught_warnings)} warnings")
        if problem.n_params not in (None, fit.n_params):
            mismatches.append(f"n_params is {fit.n_params}, not {problem.n_params}")
        if mismatches:
            failures.append(f"seed {seed}: {'; '.join(mismatches)}")
    assert not failures, "\n".join(failures)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_batch_with_mixed_statuses_matches_reference(seeds):
    """Members with different statuses do not affect each other."""
    problem_ids = [
        "columns_in_extreme_units[logit]",
        "one_huge_x_that_agrees[logit]",
        "one_huge_x_that_disagrees",
        "nearly_collinear[logit]",
        "complete_separation[logit]",
        "a_level_with_one_outcome[logit]",
        "ties_on_the_separating_plane[logit]",
    ]
    problems = {
        (problem_id, seed): generate_problem(problem_id, seed)
        for problem_id in problem_ids
        for seed in seeds
    }
    data = zip(*(problem.data for problem in problems.values()), strict=True)
    fits = jaxml.fit_batch(jaxml.logistic, *map(np.stack, data))
    params, se = (np.c_[values["intercept"], values["coef"]] for values in (fits.params, fits.se))
    failures = [
        f"{case}: {mismatch}"
        for member_index, (case, problem) in enumerate(problems.items())
        for mismatch in iter_mismatches(
            problem,
            fits.status[member_index],
            fits.labels,
            params[member_index],
            se[member_index],
            fits.loglik[member_index],
        )
    ]
    assert not failures, "\n".join(failures)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("problem_id", GENERATORS)
def test_compiled_batch_matches_loop_of_single_fits(problem_id, configure):
    """The members are draws of one problem. Each is repeated, so that they fill a vector."""
    problems = [generate_problem(problem_id, seed) for seed in range(SEED_COUNT)]
    model = problems[0].model
    init = problems[0].init
    configure(mode=ExecutionMode.HOST)
    loop = [jaxml.fit(model, *problem.data, init=init) for problem in problems]
    configure(mode=ExecutionMode.COMPILED)
    data = zip(*(problem.data for problem in problems * 6), strict=True)
    batch = jaxml.fit_batch(model, *map(np.stack, data), init=init)

    for index, (problem, fit) in enumerate(zip(problems, loop, strict=True)):
        member = batch.member(index)
        params, se = flatten_values(fit.params), flatten_values(fit.se)
        assert member.status == fit.status
        if fit.status == Status.NOT_CONVERGED:
            continue
        assert member.loglik == pytest.approx(fit.loglik, abs=problem.loglik_atol)
        assert_allclose(flatten_values(member.se), se, rtol=1e-3)
        tolerance = np.where(se > 0, 1e-4 * se, 1e-5 * np.nan_to_num(abs(params), posinf=0))
        member_params = flatten_values(member.params)
        # From a symmetric start, rounding selects one of the equivalent maxima.
        for label, period in problem.periods.items():
            entry = fit.labels.index(label)
            member_params[entry] -= period * round((member_params[entry] - params[entry]) / period)
        assert np.isclose(member_params, params, 1e-15, tolerance, True).all()
