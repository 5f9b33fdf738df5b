"""Penalties and priors in batches, with aliased columns and with sampling weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import Status


@pytest.mark.parametrize("argument", ["prior", "penalty"])
def test_term_with_one_entry_per_member_raises(rng, argument):
    centres = np.arange(5.0)
    options = {argument: lambda params: (params["mu"] - centres) ** 2}
    with pytest.raises(ValueError, match=f"{argument} returned shape .* 5 members"):
        jaxml.fit_batch(jaxml.gaussian, rng.normal(size=(5, 8)), **options)


@pytest.mark.parametrize("multiple", [0, 3])
def test_firth_ignores_an_aliased_column(multiple):
    x = np.repeat([0.0, 1.0], 4)
    noise = np.tile([1.0, 1.0, -1.0, -1.0], 2)
    y = [0, 1, 0, 1, 1, 1, 1, 1]
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        fit = jaxml.fit(jaxml.logistic, np.c_[x, noise, multiple * noise], y, penalty=jaxml.firth())
    reduced = jaxml.fit(jaxml.logistic, np.c_[x, noise], y, penalty=jaxml.firth())
    assert fit.status == Status.NOT_IDENTIFIED
    assert fit.params["coef"][0] == pytest.approx(reduced.params["coef"][0], rel=1e-6)
    assert fit.se["coef"][0] == pytest.approx(reduced.se["coef"][0], rel=1e-6)


def test_sampling_weights_are_scaled_within_each_group_under_a_prior(rng):
    y = rng.normal(3, 1, size=(2, 10))
    weights = rng.uniform(1, 2, size=(2, 10)) * [[1e-3], [1e3]]
    fits = jaxml.fit_groups(
        jaxml.gaussian,
        y.ravel(),
        groups=np.repeat([0, 1], 10),
        sampling_weights=weights.ravel(),
        fixed={"sigma": 1},
        prior=lambda params: -5 * params["mu"] ** 2 / 2,
    )
    assert_allclose(fits.params["mu"], np.average(y, 1, weights) * 10 / 15)
