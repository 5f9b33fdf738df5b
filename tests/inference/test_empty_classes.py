"""An ordinal fit with empty classes matches the fit to the non-empty classes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

ARM = np.repeat([0.0, 1.0], 5)
GRADE = np.tile(np.arange(5), 2)
COUNTS = np.array([6, 11, 17, 9, 4, 2, 7, 14, 21, 8])
NEW_ARMS = np.array([0.0, 1.0])


def fit_without_classes(model, empty_classes):
    row_mask = ~np.isin(GRADE, empty_classes)
    return jaxml.fit(model, ARM[row_mask], GRADE[row_mask], weights=COUNTS[row_mask])


def test_bootstrap_replicates_without_highest_classes_keep_lower_cuts():
    counts = np.where(GRADE > 2, ARM == 0, COUNTS)
    fit = jaxml.fit(jaxml.ordinal(), ARM, GRADE, weights=counts)
    cuts = fit.bootstrap(16).estimates["cuts"]
    assert np.any(cuts[:, 2] == np.inf)
    assert_array_equal(np.isnan(cuts), False)
    assert np.isfinite(cuts[:, :2]).all()


@pytest.mark.parametrize("empty_classes", [[0, 1], [0, 4], [0, 2]], ids=str)
def test_fit_with_empty_classes_matches_fit_without_them(empty_classes):
    model = jaxml.ordinal()
    fit = jaxml.fit(model, ARM, GRADE, weights=COUNTS * ~np.isin(GRADE, empty_classes))
    reference = fit_without_classes(model, empty_classes)
    expected_probs = np.zeros((2, 5))
    expected_probs[:, reference.classes] = reference.predict(NEW_ARMS)
    assert fit.status == jaxml.Status.BOUNDARY
    assert_allclose(fit.predict(NEW_ARMS), expected_probs, atol=1e-8)
    finite_cuts = reference.classes[:-1]
    for actual, expected in (fit.params, reference.params), (fit.se, reference.se):
        assert_allclose(actual["coef"], expected["coef"], rtol=1e-5)
        assert_allclose(actual["cuts"][finite_cuts], expected["cuts"], rtol=1e-5)


def test_batch_member_without_lowest_class_matches_single_fit():
    weights = np.stack([COUNTS, COUNTS * (GRADE > 0)])
    data = np.tile(ARM[:, None], (2, 1, 1)), np.tile(GRADE, (2, 1))
    fits = jaxml.fit_batch(jaxml.ordinal(), *data, weights=weights)
    reference = fit_without_classes(jaxml.ordinal(), [0])
    assert_allclose(fits.se["cuts"][1, 1:], reference.se["cuts"], rtol=1e-5)
    assert_allclose(fits.predict(NEW_ARMS)[1, :, 1:], reference.predict(NEW_ARMS), atol=1e-8)
