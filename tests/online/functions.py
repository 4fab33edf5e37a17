"""Rewards for the tiny model's random bytes, and a stand-in for a serving engine."""

import random

END = 258


def evenness(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def brevity(completion_ids, kind, **_):
    return [None if own == "free" else -len(ids) / 10 for ids, own in zip(completion_ids, kind, strict=True)]


def mixed(completion_ids, kind, **_):
    """Some groups are tied, and some replies have no reward."""
    rewards = zip(evenness(completion_ids), completion_ids, kind, strict=True)
    return [0.3 if own == "free" else None if ids[0] % 7 == 0 else reward for reward, ids, own in rewards]


def nothing(completions, **_):
    return [0.1] * len(completions)


def serving_engine(prompts, run):
    """Its log-probs are near the tiny model's, some of its replies are cut off, and a tool wrote parts of some."""
    rng, replies = random.Random(run.step), {"completion_ids": [], "logprobs": [], "env_mask": []}
    for _ in range(len(prompts) * run.args.num_generations):
        ids = [rng.randrange(25) * 10 + rng.randrange(3) for _ in range(rng.randint(1, 6))] + [END] * (
            rng.random() < 0.7
        )
        replies["completion_ids"].append(ids)
        replies["logprobs"].append([rng.gauss(-5.7, 0.4) for _ in ids])
        replies["env_mask"].append([int(place != 2) for place in range(len(ids))])
    return replies
