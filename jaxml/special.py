"""Numerically stable building blocks of the built-in families, for user-defined families."""

from jaxml.models.branches import only_if
from jaxml.models.special.elementary import log1mexp
from jaxml.models.special.normal import log_ndtr_pair
from jaxml.parameters.linked_values import log, log_pair
from jaxml.runtime.arrays import get_namespace as namespace

__all__ = ["log", "log1mexp", "log_ndtr_pair", "log_pair", "namespace", "only_if"]
