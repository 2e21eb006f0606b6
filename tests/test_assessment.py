import json
import threading
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from steadylearn.assessment import assess_predictions, render_page
from steadylearn.data.prefetch import map_ahead
from steadylearn.errors import InputError


def test_assessment_matches_a_worked_example():
    probabilities = [[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.45, 0.55]]
    assessment = assess_predictions(probabilities, ["cat", 7], ["cat", 7, 7, "fox"])
    assert assessment.accuracy == 0.5
    assert assessment.calibration_error == pytest.approx((0.8 + 0.3 + 0.55) / 4)
    assert assessment.recalls == [("fox", 0, 1), (7, 0.5, 2), ("cat", 1, 1)]
    assert assessment.confusions == [(7, "cat", 1), ("fox", 7, 1)]
    assert assessment.unknown_labels == ["fox"]
    assert json.loads(json.dumps(assessment.to_dict()))["misclassifications"][0] == {
        "example_index": 1,
        "label": 7,
        "predicted": "cat",
        "confidence": 0.9,
    }
    assert "Accuracy: 50.0%" in str(assessment) and " 50.0%         2  7\n" in str(assessment)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(0, 99))
def test_accuracy_is_the_weighted_mean_of_recalls(labels, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), len(labels))
    assessment = assess_predictions(probabilities, [0, 1, 2], labels)
    correct_count = sum(row.recall * row.example_count for row in assessment.recalls)
    assert correct_count == pytest.approx((probabilities.argmax(1) == labels).sum())
    assert correct_count == pytest.approx(assessment.accuracy * len(labels))
    assert assessment.calibration_error >= abs(probabilities.max(1).mean() - assessment.accuracy) - 1e-9


def test_labels_match_in_any_unicode_form():
    assert assess_predictions([[1.0]], [unicodedata.normalize("NFD", "café")], ["café"]).accuracy == 1


@pytest.mark.parametrize(("probabilities", "labels"), [(np.empty((0, 1)), []), ([[1.0]], ["a", "a"])])
def test_empty_or_mismatched_input_raises(probabilities, labels):
    with pytest.raises(InputError, match="one label per example"):
        assess_predictions(probabilities, ["a"], labels)


def test_page_escapes_user_text():
    markup = '"><script>alert(1)</script>'
    assessment = assess_predictions([[1.0]], [markup], [markup * 2])
    page = render_page(
        assessment, markup, [(assessment.misclassifications[0], markup, Image.new("L", (4, 4)))]
    )
    assert "<script" not in page and "&lt;script" in page and page.count("data:image/jpeg") == 1


def test_map_ahead_computes_the_next_result_before_it_is_requested():
    started = [threading.Event() for _ in range(3)]
    results = map_ahead(lambda index: started[index].set() or index, range(3))
    assert next(results) == 0 and started[1].wait(5) and not started[2].is_set()
    assert list(results) == [1, 2]
