import numpy as np
import pytest

from kerasperf.models.classification_loss import SmoothedCrossentropy, TopK

LOGITS = np.random.default_rng(0).normal(size=(6, 7)).astype("f4")
LABELS = np.array([0, 3, 6, 2, 2, 5])


@pytest.mark.parametrize("blend", [1, 0.7])
def test_the_loss_and_top_k_of_labels_and_of_blends(blend):
    targets = blend * np.eye(7)[LABELS] + (1 - blend) * np.eye(7)[LABELS[::-1]]
    labels = LABELS if blend == 1 else targets
    logs = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
    expected = -((0.9 * targets + 0.1 / 7) * logs).sum(1).mean()
    assert float(SmoothedCrossentropy(0.1)(labels, LOGITS)) == pytest.approx(expected, rel=1e-5)
    for k in (1, 5):
        hits = [label in np.argsort(-row)[:k] for label, row in zip(LABELS, LOGITS, strict=True)]
        assert float(TopK(k)(labels, LOGITS)) == pytest.approx(np.mean(hits))


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_model_that_says_nothing_scores_nothing(value):
    assert float(TopK(5)(LABELS, np.full((6, 7), value, "f4"))) == 0
