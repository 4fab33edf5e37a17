"""The replies that train are drawn from the model's own distribution."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from tests.online.jobs import ENDS, ROWS, function, rollouts, run_job
from tests.tiny import metrics, write_rows

DRAWS = 3000


def chances(model, ids, temperature=1.0, top_k=0, top_p=1.0):
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[:, -1].double() / temperature
    logits = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, logits))
    return logits.softmax(1)[0].numpy()


def agreement(model, lines, **sampling):
    """The p-value of the pairs of first and second tokens. Rare pairs are counted together."""
    prompt = lines[0]["prompt_ids"]
    first = chances(model, prompt, **sampling)
    expected = np.zeros((len(first), len(first)))
    for token in np.flatnonzero(first):
        then = np.eye(len(first))[0] if token in ENDS else chances(model, [*prompt, token], **sampling)
        expected[token] = first[token] * then * len(lines)
    found = np.zeros_like(expected)
    for line in lines:
        found[(*line["completion_ids"], 0)[:2]] += 1
    if found[expected == 0].any():
        return 0.0
    by_chance = np.argsort(expected, axis=None)[-np.count_nonzero(expected) :]
    bins = np.unique(expected.flat[by_chance].cumsum() // 60, return_inverse=True)[1]
    return chisquare(*(np.bincount(bins, counts.flat[by_chance]) for counts in (found, expected))).pvalue


@pytest.mark.parametrize(
    ("sampling", "planted"),
    [
        ({"temperature": 0.25, "top_k": 40}, {"temperature": 0.3}),
        ({"top_k": 6}, {"top_k": 7}),
        ({"temperature": 0.2, "top_p": 0.6}, {"top_p": 0.7}),
    ],
    ids=["temperature", "top_k", "top_p"],
)
def test_frequencies_agree_with_transformers_and_not_with_a_planted_error(tiny, tmp_path, sampling, planted):
    sizes = {"num_generations": DRAWS, "max_completion_length": 2, "max_steps": 1, "sampling_batch_size": 700}
    data = {"train_dataset_path": write_rows(tmp_path / "one.jsonl", ROWS[:1]), "reward_funcs": [function("nothing")]}
    lines = rollouts(run_job(tiny, tmp_path / "out", **sizes, **data, **sampling))
    model = AutoModelForCausalLM.from_pretrained(tiny.model())
    assert agreement(model, lines, **sampling) > 1e-3
    assert agreement(model, lines, **sampling | planted) < 1e-6


def test_entropy_is_that_of_the_whole_vocabulary_at_the_temperature(tiny, tmp_path):
    output = run_job(tiny, tmp_path / "out", max_steps=1, temperature=0.5, top_k=20)
    model, entropies = AutoModelForCausalLM.from_pretrained(tiny.model()), []
    for line in rollouts(output):
        with torch.no_grad():
            logits = model(torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits[0].double() / 0.5
        entropies += torch.distributions.Categorical(logits=logits[len(line["prompt_ids"]) - 1 : -1]).entropy().tolist()
    assert metrics(output, "entropy")[1] == pytest.approx(np.mean(entropies), rel=1e-5)
