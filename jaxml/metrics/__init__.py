"""Metrics for the labels and probabilities that a classifier predicts, and cosine similarity."""

from jaxml.metrics.classification import (
    accuracy,
    class_labels,
    confusion_matrix,
    f1,
    precision,
    recall,
    report,
)
from jaxml.metrics.scoring import log_loss, roc_auc
from jaxml.metrics.similarity import cosine_similarity

__all__ = [
    "accuracy",
    "class_labels",
    "confusion_matrix",
    "cosine_similarity",
    "f1",
    "log_loss",
    "precision",
    "recall",
    "report",
    "roc_auc",
]
