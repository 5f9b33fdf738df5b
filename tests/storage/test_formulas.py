"""The terms that a stored formula may have."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxml

from .cases import FIXTURE_DIRECTORY, FRAME, NEW_FRAME, get_fit

REFUSED_TERMS = [
    "I(x - x.mean())",
    "I(x.shift(1).fillna(0))",
    "np.cumsum(x)",
    "np.argsort(x)",
    "I(x / max(x))",
    "I(x / x[0])",
    "I(x * (x @ z))",
    "I(np.array([value**2 for value in x]))",
    "x.map(lambda value: value**2)",
    "bs(x, knots=np.quantile(x, [0.5]))",
]


@pytest.mark.parametrize(
    "terms",
    [
        ". - visits - time - status - grade",
        "1",
        "0 + arm:x",
        "arm / center(x) + center(center(z) ** 2)",
        "scale(x, ddof=0) + standardize(z)",
        "poly(x, 2, raw=True) + poly(z, 3)",
        "bs(x, knots=[3, 6], degree=2) + cc(z, df=3, constraints='center')",
        "C(ward, contr.poly) + C(arm, contr.treatment(base='c'))",
        "C(arm, levels=['c', 'b', 'a']) + C(x > 4)",
        "np.where(arm == 'a', x, -z) + np.clip(x, 3, 6) + np.sin(2 * np.pi * z)",
        "{Q('body mass') ** -1} + I((x > 3) & ~(z > 0)) + log(abs(x))",
    ],
)
def test_allowed_terms_predict_as_in_original(terms, reload_fit):
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {terms}", FRAME)
    loaded = reload_fit(fit)
    assert loaded.labels == fit.labels
    for frame in (NEW_FRAME, NEW_FRAME[:1]):
        assert_array_equal(loaded.predict(frame), fit.predict(frame))


def test_declared_order_of_levels_is_kept(reload_fit):
    frame = FRAME.assign(arm=pd.Categorical(FRAME.arm, ["c", "a", "b"], ordered=True))
    fit = jaxml.fit_formula(jaxml.linear, "y ~ I(arm > 'a')", frame)
    is_last = FRAME.arm == "b"
    expected = np.where(NEW_FRAME.arm == "b", FRAME.y[is_last].mean(), FRAME.y[~is_last].mean())
    np.testing.assert_allclose(reload_fit(fit).predict(NEW_FRAME), expected)


def test_text_that_term_only_compares_is_not_stored(reload_fit, path):
    frame = FRAME.assign(name=[f"patient {index}" for index in range(len(FRAME))])
    fit = jaxml.fit_formula(jaxml.linear, "y ~ I(name == 'patient 7')", frame)
    assert_array_equal(reload_fit(fit).predict(frame[5:9]), fit.predict(frame[5:9]))
    assert b"patient 8" not in path.read_bytes()


def test_dropped_rows_are_counted(reload_fit):
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.ward == 0))
    fit = jaxml.fit_formula(jaxml.linear, "y ~ center(x) + C(arm, Sum)", frame, missing="drop")
    loaded = reload_fit(fit)
    assert "50 used, 10 dropped" in repr(loaded)
    assert_array_equal(loaded.predict(NEW_FRAME), fit.predict(NEW_FRAME))


def test_unknown_level_is_refused(reload_fit):
    with pytest.raises(ValueError, match="not among its levels"):
        reload_fit(get_fit("formula")).predict(NEW_FRAME.assign(arm="d"))


def test_terms_are_tested_by_name(reload_fit):
    fit = get_fit("splines")
    assert jaxml.wald_test(reload_fit(fit), "bs(x, df=4)") == jaxml.wald_test(fit, "bs(x, df=4)")


@pytest.mark.parametrize("term", REFUSED_TERMS)
def test_other_term_is_refused_when_saving(term, path):
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {term}", FRAME)
    with pytest.raises(ValueError, match="is refused"):
        jaxml.save_fit(fit, path)
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ x", "offset": "z - z.mean()"},
        {"formula": "y ~ x + (1 | ward.astype(int))"},
    ],
)
def test_other_offset_or_grouping_is_refused_when_saving(options, path):
    with pytest.raises(ValueError, match="is refused"):
        jaxml.save_fit(jaxml.fit_formula(jaxml.linear, frame=FRAME, **options), path)


@pytest.mark.parametrize(
    "term",
    [
        *REFUSED_TERMS,
        "print(x)",
        "x.values",
        "np.add.outer(x, x)",
        "np.log(x, x)",
        "np.log(x, out=x)",
        "center(x, _state=0)",
        "C(x, len('a'))",
        "np",
    ],
)
def test_other_term_is_refused_when_loading(term, copy_edited_file, capsys):
    def replace_offset(document):
        document["formula"]["arguments"][0]["expression"]["text"] = term

    path = copy_edited_file(FIXTURE_DIRECTORY / "formula.npz", replace_offset)
    with pytest.raises(ValueError, match="is refused"):
        jaxml.load_fit(path)
    assert not capsys.readouterr().out


def test_transform_without_its_state_is_refused(copy_edited_file):
    def remove_center(document):
        del document["formula"]["designs"][0]["expressions"][0]["transforms"][0]["center"]

    with pytest.raises(ValueError, match="key 'center'"):
        jaxml.load_fit(copy_edited_file(FIXTURE_DIRECTORY / "formula.npz", remove_center))
