"""`save_fit` and `load_fit`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxml.models.model import Model
from jaxml.results.fit import Fit
from jaxml.storage.archive import read_archive, write_archive
from jaxml.storage.fits import decode_fit, encode_fit
from jaxml.storage.models import ModelMismatchError

_MALFORMED_RECORD_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


def save_fit(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a fit to one file, which has no pickle, no code and no training rows.

    The file is replaced atomically: if writing fails, an existing file is unchanged. Every later
    release of jaxml opens it.

    Args:
        fit: A single fit, a batch, a path or a mixed fit.
        path: The file to write. No suffix is added.

    Raises:
        TypeError: If `fit` is not a `Fit`.
        ValueError: If the format cannot represent the fit, as for a formula term with anything but
            arithmetic, NumPy's elementwise functions and the documented transforms.
        OSError: If the file cannot be written.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"save_fit takes a Fit and then a path, not a {type(fit).__name__} first")
    try:
        with fit._state.spec.placement.use_local_device():
            record = encode_fit(fit)
        # A record that cannot be decoded must fail now, while the user still has the fit.
        decode_fit(record, None if fit.model.is_builtin else fit.model)
    except ValueError as error:
        raise ValueError(f"save_fit cannot store this fit: {error}") from error
    write_archive(record, Path(path))


def load_fit(path: str | os.PathLike[str], model: Model | Callable[..., Any] | None = None) -> Fit:
    """Read a fit that `save_fit` wrote. No code from the file is run.

    The result prints, predicts for new rows, and gives tables, Wald intervals, Wald tests and
    `derive`. A method that needs the fitted rows raises `ValueError`.

    Args:
        path: The file to read.
        model: The user-defined model that was fitted, alone or inside its combinators. It is
            checked against the stored names, shapes and constraints. A model made of built-ins is
            rebuilt without it, and so is the fit of a plain function.

    Returns:
        A `Fit`, `PathFit` or `MixedFit`, as was saved.

    Raises:
        ValueError: If the file is truncated, damaged, not from `save_fit` or of a newer format; if
            it has a formula term that is not allowed; or if `model` is missing or does not match.
        OSError: If the file cannot be read.
    """
    record = read_archive(Path(path))
    try:
        return decode_fit(record, model)
    except ModelMismatchError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except _MALFORMED_RECORD_ERRORS as error:
        reason = f"it lacks or misuses the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a valid stored fit: {reason}") from error
