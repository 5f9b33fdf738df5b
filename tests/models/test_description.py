"""Each combinator records what it does in the model's description."""

import math

import pytest

import jaxml
from jaxml import censored, delayed_entry, gamma, gaussian, mixture, regression, truncated
from jaxml.models.description import AddedZeros, EffectScale, Truncation
from jaxml.parameters.constraints import Constraint, Positive


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (gaussian, ("sigma", 2)),
        (jaxml.lognormal, ("sigma", 2)),
        (jaxml.student_t, ("sigma", 2)),
        (jaxml.laplace, ("scale", 1)),
        (gamma, ("shape", -1)),
        (jaxml.weibull, None),
    ],
)
def test_dispersion_is_preserved_by_combinators(family, expected):
    model = regression(delayed_entry(censored(truncated(family, high=9))))
    description = jaxml.varying(model, "intercept").description
    assert description.dispersion == expected
    assert description.family == family.name


@pytest.mark.parametrize(
    "model",
    [
        mixture(gaussian, gaussian),
        regression(jaxml.linear, on="sigma"),
        regression(gaussian, on="sigma"),
        regression(gamma, on="rate"),
        regression(regression(jaxml.hurdle(gamma)), on="zero"),
    ],
)
def test_dispersion_is_dropped_unless_it_scales_every_predictor(model):
    assert model.description.dispersion is None


def test_links_follow_the_order_of_predictors():
    model = regression(jaxml.linear, on="sigma")
    expected = (("mu", Constraint(), EffectScale.RESPONSE), ("sigma", Positive(), EffectScale.LOG))
    assert model.description.links == expected


def test_observation_scheme_records_each_combinator():
    count_model = jaxml.hurdle(truncated(jaxml.poisson, high=7.5))
    scheme = censored(censored(count_model), "left").description.observation
    assert scheme.zeros == AddedZeros(True, Truncation(-math.inf, 7))
    assert scheme.censoring == (("right", "censored"), ("left", "left_censored"))
    assert scheme.entry_column is None
    assert delayed_entry(gamma).description.observation.entry_column == "entry"


def test_mixture_renames_the_parameters_of_its_components():
    description = mixture(jaxml.gev, gaussian, jaxml.gev).description
    assert [component.first_equal_index for component in description.components] == [0, 1, 0]
    assert description.components[1].parameter_names == {"mu": "mu2", "sigma": "sigma2"}
    assert description.regularity_limits == (("shape1", -0.5), ("shape3", -0.5))


def test_user_model_family_defaults_to_model_name():
    model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2), {"mu": 0.0}, name="square")
    assert regression(model).description.family == "square"
