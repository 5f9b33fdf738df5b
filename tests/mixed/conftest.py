import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def frame():
    """168 pupils in 24 rooms nested in 6 schools, crossed with 5 raters."""
    rng = np.random.default_rng(3)
    room = rng.permutation(168) % 24
    rater = rng.integers(5, size=168)
    x = rng.normal(size=168)
    room_intercept, room_slope = rng.normal(size=(2, 24))[:, room]
    signal = (
        0.5 * x
        + room_intercept
        + np.array([0, 2, -1, 1.5, -2, 0])[room // 4]
        + rng.normal(size=5)[rater]
    )
    return pd.DataFrame(
        {
            "room": room,
            "school": np.array(list("abcdef"))[room // 4],
            "rater": rater,
            "x": x,
            "y": signal + 0.7 * room_slope * x + 0.6 * rng.normal(size=168),
            "passed": rng.logistic(size=168) < signal,
            "count": rng.poisson(np.exp(signal / 2)),
        }
    )
