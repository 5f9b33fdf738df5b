"""A loaded fit gives the results of the original, or raises because it has no rows."""

import dataclasses
import datetime
import decimal
import enum
import pickle
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.problems.builders import MAX_DENSE_PARAMETER_COUNT
from jaxml.storage import fits

from .cases import (
    CASES,
    FRAME,
    NEW_FRAME,
    ROW_COUNT,
    USER_MODEL,
    X,
    assert_results_match,
    collect_results,
    get_fit,
)

MISSING_ROWS_MESSAGE = "needs the fitted rows"


@pytest.mark.parametrize("name", CASES)
def test_loaded_fit_matches_original(name, reload_fit):
    fit = get_fit(name)
    loaded = reload_fit(fit, CASES[name].model)
    new_data = CASES[name].new_data
    assert type(loaded) is type(fit)
    assert repr(loaded) == repr(fit)
    assert repr(loaded.to_dict()) == repr(fit.to_dict())
    pd.testing.assert_frame_equal(loaded.table(), fit.table(), check_exact=True)
    assert_results_match(collect_results(loaded, new_data), collect_results(fit, new_data), 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_loaded_fit_is_saved_as_same_bytes(name, reload_fit, path, tmp_path):
    jaxml.save_fit(reload_fit(get_fit(name), CASES[name].model), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_file_has_no_training_values(name, path):
    jaxml.save_fit(get_fit(name), path)
    content = path.read_bytes()
    for column in ("x", "z", "y", "time", "body mass"):
        # The boundary knots of a spline are the extreme values.
        for value in np.sort(FRAME[column])[1:-1]:
            assert value.tobytes() not in content
            assert str(value).encode() not in content


@pytest.mark.parametrize("name", ["batch", "irregular_batch", "path", "delayed_entry"])
def test_loaded_members_match_original_members(name, reload_fit):
    fit = get_fit(name)
    loaded = reload_fit(fit)
    new_data = CASES[name].new_data
    for label in range(len(fit.status)) if fit.groups is None else fit.groups:
        assert repr(loaded.member(label)) == repr(fit.member(label))
        expected = collect_results(fit.member(label), new_data)
        assert_results_match(collect_results(loaded.member(label), new_data), expected, 1e-12)


def test_unpenalised_member_of_path_needs_rows_for_standard_errors(reload_fit):
    fit = jaxml.fit_path(jaxml.linear, X, FRAME.y, strengths=[5, 0])
    member = reload_fit(fit).member(1)
    assert_array_equal(member.predict(X), fit.member(1).predict(X))
    with pytest.raises(ValueError, match=MISSING_ROWS_MESSAGE):
        member.table()


def test_loaded_event_counts_match_frame(reload_fit):
    rows = FRAME[FRAME.arm == "b"]
    censored_rows = rows[rows.status == 0]
    expected = (
        f"{rows.status.sum()} observed, {len(censored_rows)} censored "
        f"({(censored_rows.z <= 0).sum()} in an interval)"
    )
    assert expected in repr(reload_fit(get_fit("delayed_entry")).member("b"))


def test_groups_in_several_partitions_keep_their_order(reload_fit):
    sizes = [40_000, 3, 9, 1]
    labels = np.repeat(["c", "a", "d", "b"], sizes)
    time = np.random.default_rng(0).exponential(size=len(labels))
    flags = np.arange(len(labels)) % 3 == 0
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_groups(
            jaxml.censored(jaxml.exponential), time, flags | (labels == "b"), groups=labels
        )
    loaded = reload_fit(fit)
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    assert [repr(loaded.member(label)) for label in "abcd"] == [
        repr(fit.member(label)) for label in "abcd"
    ]


@pytest.mark.parametrize("name", ["formula", "mixed", "censored"])
@pytest.mark.parametrize(
    "use_rows",
    [
        lambda fit: fit.predict(),
        lambda fit: fit.residuals(),
        lambda fit: fit.effects(**{"random": False} if isinstance(fit, jaxml.MixedFit) else {}),
        lambda fit: fit.robust(),
        lambda fit: fit.robust("ward"),
        lambda fit: fit.robust(FRAME.ward),
        lambda fit: fit.bootstrap(5),
        lambda fit: fit.bootstrap(5, "parametric"),
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.profile("Intercept"),
        lambda fit: fit.derive(lambda params: params["Intercept"]).confint(method="profile"),
        lambda fit: jaxml.lr_test(fit, fit),
        lambda fit: jaxml.aic_table([fit]),
        lambda fit: jaxml.term_tests(fit),
    ],
)
def test_method_that_needs_rows_raises(name, use_rows, reload_fit):
    loaded = reload_fit(get_fit(name))
    with pytest.raises(ValueError, match=MISSING_ROWS_MESSAGE):
        use_rows(loaded)


@pytest.mark.parametrize("name", ["formula", "mixed"])
def test_simulation_needs_new_rows(name, reload_fit):
    loaded = reload_fit(get_fit(name))
    assert_array_equal(loaded.simulate(NEW_FRAME), get_fit(name).simulate(NEW_FRAME))
    with pytest.raises(ValueError, match=MISSING_ROWS_MESSAGE):
        loaded.simulate()


@pytest.mark.parametrize(("location", "scale"), [(0, 1), (0, 1e-9), (-1e9, 1e3), (1e12, 1e11)])
def test_quantiles_do_not_depend_on_rows(location, scale, reload_fit):
    y = location + scale * FRAME.y.to_numpy()
    loaded = reload_fit(jaxml.fit(jaxml.gaussian, y))
    expected = y.mean() + y.std() * np.array([0, 1.959963984540054])
    assert_allclose(loaded.quantile([0.5, 0.975]).estimate, expected, rtol=0, atol=1e-7 * scale)
    assert_allclose(loaded.survival(expected).estimate, [0.5, 0.025], atol=1e-7)


@pytest.mark.parametrize("row_count", [3, ROW_COUNT])
def test_cone_whose_edges_are_many_rows_is_not_stored(row_count, reload_fit):
    design = np.column_stack([np.cos(np.arange(row_count)), np.sin(np.arange(row_count))])
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.logistic, design, design[:, 0] > 0)
    loaded = reload_fit(fit)
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    with pytest.raises(ValueError, match=MISSING_ROWS_MESSAGE):
        loaded.predict(design)


def test_deferred_covariance_is_computed_before_saving(reload_fit):
    size = MAX_DENSE_PARAMETER_COUNT + 1
    fit = jaxml.fit(
        lambda params, y: -2 * ((y - params["mu"]) ** 2).sum(),
        np.linspace(0, 1, size),
        init={"mu": np.zeros(size)},
    )
    assert "not yet computed" in repr(fit)
    assert_allclose(reload_fit(fit).se["mu"], np.full(size, 0.5))


def test_trace_and_dtype_are_kept(reload_fit):
    fit = jaxml.fit(jaxml.gaussian, FRAME.y, init={"mu": 0}, trace=True, dtype=np.float32)
    loaded = reload_fit(fit)
    np.testing.assert_equal(tuple(loaded.trace), tuple(fit.trace))
    assert loaded.params["mu"].dtype == fit.params["mu"].dtype


def test_loaded_fit_can_be_pickled(reload_fit):
    loaded = pickle.loads(pickle.dumps(reload_fit(get_fit("formula"))))
    assert_array_equal(loaded.predict(NEW_FRAME), get_fit("formula").predict(NEW_FRAME))


def test_stacked_new_rows_are_checked_against_member_index(reload_fit):
    index = pd.Index(["u", "t"])
    trials = pd.DataFrame(np.full((2, 5), 9), index)
    loaded = reload_fit(jaxml.fit_batch(jaxml.binomial, trials // 2, trials))
    with pytest.raises(ValueError, match="different orders"):
        loaded.predict(trials[::-1])


@pytest.mark.parametrize(
    "labels",
    [
        [2**63 + 1, -1],
        [0.5, np.inf],
        [True, False],
        ["é", "a\0b"],
        [b"a", b"b"],
        [decimal.Decimal("1.10"), decimal.Decimal(2)],
        [datetime.date(2020, 1, 2), datetime.date(2021, 3, 4)],
        [datetime.time(1, 2), datetime.time(3, 4)],
        pd.to_datetime(["2020-01-01 00:00:00.000000001", "2020-06-01 00:00:00.0"]),
        pd.date_range("2020-01-01", periods=2, freq="200D", tz="Europe/Paris"),
        pd.to_timedelta([1, 2], "D"),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.cut([1.0, 5.0], [0, 2.5, 9]),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_values(labels, reload_fit):
    frame = FRAME.assign(label=pd.Series(labels).iloc[np.arange(ROW_COUNT) % 2].array)
    for options in ({"formula": "y ~ C(label)"}, {"formula": "y ~ x", "by": "label"}):
        fit = jaxml.fit_formula(jaxml.linear, frame=frame, **options)
        loaded = reload_fit(fit)
        pd.testing.assert_frame_equal(loaded.table(), fit.table())
        assert_array_equal(loaded.predict(frame[1:4]), fit.predict(frame[1:4]))


def test_label_of_unknown_type_is_refused(path):
    class Label(enum.StrEnum):
        FIRST = "first"

    fit = dataclasses.replace(get_fit("batch"), groups=np.array([Label.FIRST] * 3, object))
    with pytest.raises(ValueError, match="no label of type Label"):
        jaxml.save_fit(fit, path)


def test_state_unknown_to_format_is_refused(path):
    @dataclasses.dataclass(frozen=True)
    class ExtendedFit(jaxml.Fit):
        extra: int = 1

    fit = get_fit("single")
    with pytest.raises(ValueError, match="no record for the type ExtendedFit"):
        jaxml.save_fit(ExtendedFit(fit._state, fit._encoder), path)
    assert not path.exists()


def test_field_unknown_to_format_is_refused_unless_default(path, monkeypatch):
    monkeypatch.setattr(fits, "_FIT_FIELDS", fits._FIT_FIELDS.replace(" groups ", " "))
    jaxml.save_fit(get_fit("single"), path)
    with pytest.raises(ValueError, match=r"no record for Fit\.groups"):
        jaxml.save_fit(get_fit("groups"), path)


def test_swapped_arguments_are_refused(path):
    with pytest.raises(TypeError, match="a Fit and then a path"):
        jaxml.save_fit(path, get_fit("single"))


@pytest.mark.parametrize(
    "model",
    [USER_MODEL, jaxml.censored(USER_MODEL), jaxml.regression(jaxml.censored(USER_MODEL))],
)
def test_user_model_is_accepted_alone_or_in_its_combinators(model, reload_fit):
    fit = get_fit("user_model")
    assert_array_equal(reload_fit(fit, model).predict(NEW_FRAME), fit.predict(NEW_FRAME))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "pass it as model="),
        (jaxml.exponential, "model= is exponential"),
        (USER_MODEL.log_prob, "must be a jaxml.Model"),
        (jaxml.truncated(USER_MODEL, 1), "model= is truncated"),
        (dataclasses.replace(USER_MODEL, params={"scale": jaxml.positive(1.0)}), "scale: positive"),
        (dataclasses.replace(USER_MODEL, params={"rate": 1.0}), "rate: real"),
        (dataclasses.replace(USER_MODEL, params={"rate": jaxml.positive(np.ones(2))}), r"\(2,\)"),
    ],
)
def test_other_model_is_refused(model, message, reload_fit):
    with pytest.raises(ValueError, match=message):
        reload_fit(get_fit("user_model"), model)


def test_builtin_fit_accepts_only_its_own_model(reload_fit):
    assert reload_fit(get_fit("single"), jaxml.linear).model.name == "linear regression"
    with pytest.raises(ValueError, match="model= is poisson"):
        reload_fit(get_fit("single"), jaxml.poisson)


def test_function_with_custom_pytree_needs_model(reload_fit):
    class Line(NamedTuple):
        intercept: float
        slope: float

    def compute_log_likelihood(line, x, y):
        return -jnp.square(y - line.intercept - line.slope * x) / 2

    fit = jaxml.fit(compute_log_likelihood, X.x, FRAME.y, init=Line(0.0, 0.0))
    loaded = reload_fit(fit, jaxml.Model(compute_log_likelihood, Line(0.0, 0.0)))
    assert_allclose(loaded.params.slope, np.polyfit(X.x, FRAME.y, 1)[0])
    with pytest.raises(ValueError, match=r"jaxml\.Model\(function, init\)"):
        reload_fit(fit)


def test_tuple_of_new_data_is_refused_after_block_design(reload_fit):
    x = np.arange(6.0)
    blocks = np.array([[0, 1, 2, 2, 1, 0], [1, 0, 0, 2, 1, 1]])
    fits = jaxml.fit_batch(jaxml.linear, (x, blocks), x**2, in_axes=((None, 0), None))
    for fit in (fits, fits.member(0), reload_fit(fits)):
        with pytest.raises(ValueError, match="column_stack"):
            fit.predict((x[:2], blocks[0, :2]))


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_prediction_that_needs_rows_names_its_member(reload_fit):
    x = np.arange(8) % 2
    counts = np.array([[9, 40, 1, 2, 30, 11, 0, 27], [0] * 8])
    model = jaxml.regression(jaxml.negative_binomial)
    loaded = reload_fit(jaxml.fit_batch(model, x, counts, in_axes=(None, 0)))
    with pytest.raises(ValueError, match=r"index 1 .* select_members"):
        loaded.predict([0, 1])
    assert_allclose(loaded.select_members(loaded.converged).predict([0, 1]), [[10, 20]])
