"""Classification metrics that are not a mean over examples, or that rank the classes.

`targets` and `predicted` are (N,) class indices, and `probabilities` is (N, K). A blank page has the predicted index -1
and a row of NaN.
"""

import numpy as np


def compute_macro_f1(targets: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean F1 score of the classes that occur in `targets` or `predicted`."""
    totals = np.bincount(np.concatenate([targets, predicted[predicted >= 0]]))
    return 2 * _average_correct_fractions(targets, predicted, totals)


def compute_balanced_accuracy(targets: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `targets`."""
    return _average_correct_fractions(targets, predicted, np.bincount(targets))


def compute_auc(targets: np.ndarray, probabilities: np.ndarray) -> float | None:
    """Return the mean one-vs-rest ROC AUC of the classes in `targets`, or None with one class or a blank page."""
    indices = np.unique(targets)
    if len(indices) < 2 or np.isnan(probabilities[:, 0]).any():
        return None
    indices = indices[1:] if probabilities.shape[1] == 2 else indices  # the two curves are mirror images
    return float(np.mean([_compute_binary_auc(targets == index, probabilities[:, index]) for index in indices]))


def compute_top_k_accuracy(targets: np.ndarray, probabilities: np.ndarray, k: int) -> float:
    """Return the fraction of `targets` among the `k` most probable classes. As in argmax, a lower index wins a tie."""
    true_probabilities = np.take_along_axis(probabilities, targets[:, None], axis=1)
    has_lower_index = np.arange(probabilities.shape[1]) < targets[:, None]
    ranks = np.where(has_lower_index, probabilities >= true_probabilities, probabilities > true_probabilities).sum(1)
    return float(np.mean((ranks < k) & ~np.isnan(true_probabilities[:, 0])))


def _average_correct_fractions(targets: np.ndarray, predicted: np.ndarray, totals: np.ndarray) -> float:
    """Divide each class's count of correct predictions by its entry in `totals`, and average where that is positive."""
    correct_counts = np.bincount(targets[predicted == targets], minlength=len(totals))
    return float(np.mean(correct_counts[totals > 0] / totals[totals > 0]))


def _compute_binary_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the fraction of (positive, negative) pairs that are ranked correctly, counting ties as half."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return doubled_ranks.mean() / (2 * len(negatives))
