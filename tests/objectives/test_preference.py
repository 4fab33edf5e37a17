import math

import paddle
import pytest

from paddle_post.data import Example
from paddle_post.objectives import Scores
from paddle_post.objectives.preference import Preference


def loss_of(examples, policy, reference, smoothing=0.0):
    scores = Scores(examples, *(paddle.to_tensor(values, "float64") for values in (policy, reference)))
    return float(Preference("sigmoid", 0.3, smoothing).loss(scores))


def formula(ratio_gap, smoothing=0.0):
    margin = 0.3 * ratio_gap
    return (1 - smoothing) * math.log1p(math.exp(-margin)) + smoothing * math.log1p(math.exp(margin))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("gap", [-2000.0, -1.5, 0.0, 4.0, 2000.0])
def test_sigmoid(gap, smoothing):
    actual = loss_of([Example(1, ((), ()))], [gap - 10, -7], [-10, -7], smoothing)
    assert actual == pytest.approx(formula(gap, smoothing), rel=1e-7, abs=1e-12)


def test_a_list_is_the_mean_of_its_untied_pairs():
    examples = [Example(1, ((),) * 3, ranks=(0, 1, 1), weight=0.5), Example(2, ((),) * 3)]
    expected = 0.5 * (formula(1) + formula(3)) / 2 + (formula(-1) + formula(4) + formula(5)) / 3
    assert loss_of(examples, [-1, -2, -4, -3, -2, -7], [0] * 6) == pytest.approx(expected, rel=1e-9)
