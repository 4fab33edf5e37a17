"""Seeded property tests. Tokens come from a small alphabet, so that prefixes are shared at every depth."""

import datetime
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from paddle_post.arguments import load_settings
from paddle_post.data import Example, TokenPath, load_datasets
from paddle_post.data.example import permutation
from paddle_post.packing import Batching, Costs, Pack, StepPlan, deal, pack_examples
from tests.forests import forest_of, micro_batch, scored_tokens
from tests.shared_data import shared_file, smollm2


class Data(list):
    def epoch_order(self, epoch, seed):
        return permutation(len(self), seed, epoch)


def random_examples(rng, count):
    def path(prompt):
        ids = np.concatenate([prompt, rng.integers(0, 3, rng.integers(1, 9))]).astype(np.int32)
        scored = (np.arange(len(ids)) >= len(prompt)) & (rng.random(len(ids)) < 0.8)
        scored[len(prompt)] = True
        return TokenPath(ids, scored)

    examples = Data()
    for row in range(1, count + 1):
        prompt = rng.integers(0, 3, rng.integers(1, 8)) * 300  # ids over 255 would expose a sort by the wrong byte
        replies = [tuple(path(prompt) for _ in range(rng.integers(1, 3))) for _ in range(rng.integers(1, 4))]
        examples.append(Example(row, tuple(replies)))
    return examples


def predictions(examples):
    """(reply, context, target) for every scored token, worked out with no forest."""
    replies = [reply for example in examples for reply in example.replies]
    return Counter(
        (number, tuple(path.input_ids[:at]), path.input_ids[at])
        for number, reply in enumerate(replies)
        for path in reply
        for at in np.flatnonzero(path.scored)
    )


@pytest.mark.parametrize("seed", range(60))
def test_each_token_sees_exactly_its_ancestors_and_stands_once(seed):
    rng = np.random.default_rng(seed)
    examples = random_examples(rng, rng.integers(1, 9))
    own = micro_batch(examples, length=int(rng.integers(1, 150)), multiple=3)
    forest = own.forest
    seen = [[j for j in range(i + 1) if i < forest.start_rows[j]] for i in range(len(forest.tokens))]
    contexts = [tuple(forest.tokens[keys]) for keys in seen]

    expected = predictions(examples)
    prefixes = {context[:end] for _, context, _ in expected for end in range(1, len(context) + 1)}
    assert sorted(contexts[: forest.real_tokens]) == sorted(prefixes)
    assert [list(forest.positions[keys]) for keys in seen] == [list(range(len(keys))) for keys in seen]
    assert all(seen[i] == [i] for i in range(forest.real_tokens, len(seen))) and len(seen) % 3 == 0
    edges = zip(*scored_tokens(own), strict=True)
    assert Counter((reply, contexts[parent], target) for reply, parent, target in edges) == expected


@pytest.mark.parametrize("seed", range(60))
def test_each_example_trains_once_an_epoch_in_packs_that_fit(seed):
    rng = np.random.default_rng(seed)
    data = random_examples(rng, rng.integers(1, 40))
    batching = Batching(
        max_seq_len=int(rng.integers(55, 200)),
        examples_per_step=[None, int(rng.integers(1, 12))][seed % 2],
        packs_per_step=int(rng.integers(1, 4)),
        buffer_size=int(rng.integers(1, 30)),
        greedy=seed % 3 > 0,
        seed=None if seed % 5 == 0 else seed,
        preferred_pack_tokens=[None, 20][seed // 2 % 2],
        pack_multiple=int(rng.integers(1, 4)),
        costs=Costs(attended=0.1, scored=0.5),
    )
    plan, used, epochs = StepPlan(data, batching, epochs=3), [], 0
    for step in range(1, plan.total_steps + 1):
        packs = plan.packs(step)
        for pack in packs:
            own = micro_batch([data[i] for i in pack.examples])
            forest = own.forest
            assert pack.tokens == forest.real_tokens <= batching.max_seq_len
            assert pack.work == pytest.approx(pack.tokens + 0.1 * sum(forest.positions + 1) + 0.5 * len(own.edges.uses))
        assert sorted(i for pack in packs for i in pack.examples) == sorted(plan.examples(step))
        used += plan.examples(step)
        if plan.ends_epoch(step):
            assert sorted(used) == list(range(len(data)))
            used, epochs = [], epochs + 1
    assert (epochs, used) == (3, [])

    # A resumed or shortened run has the same steps, without having taken the earlier ones.
    step = int(rng.integers(1, plan.total_steps + 1))
    shorter = StepPlan(data, batching, max_steps=step)
    assert (shorter.total_steps, shorter.packs(step)) == (step, plan.packs(step))
    assert shorter.ends_epoch(step) == plan.ends_epoch(step)


def test_order_follows_the_seed_and_changes_each_epoch():
    data = random_examples(np.random.default_rng(0), 20)

    def epochs(seed):
        plan = StepPlan(data, Batching(max_seq_len=99, examples_per_step=20, seed=seed), epochs=2)
        return plan.examples(1), plan.examples(2)

    assert epochs(None) == (list(range(20)),) * 2
    assert epochs(1) == epochs(1) != epochs(2) and epochs(1)[0] != epochs(1)[1]


@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (1.1, 11), (2.55, 26)])
def test_part_of_an_epoch(epochs, steps):
    data = random_examples(np.random.default_rng(0), 20)
    assert StepPlan(data, Batching(max_seq_len=99, examples_per_step=2), epochs).total_steps == steps


def test_a_prefix_longer_than_the_preferred_pack_is_still_shared():
    ids = [np.array([7] * 1000 + [row, 1, 2], np.int32) for row in range(8)]
    data = Data(Example(1, ((TokenPath(each, np.arange(1003) > 1000),),)) for each in ids)
    plan = StepPlan(data, Batching(max_seq_len=4096, examples_per_step=8, preferred_pack_tokens=500))
    assert [pack.tokens for pack in plan.packs(1)] == [1000 + 8 * 2]


def test_packs_are_dealt_by_cost():
    packs = [Pack((), 1, work) for work in (9, 1, 5, 5, 4, 6)]
    hands = deal(packs, 3)
    assert sorted(index for hand in hands for index in hand) == list(range(6))
    assert [sum(packs[index].work for index in hand) for hand in hands] == [10, 10, 10]
    assert deal(packs[:1], 2) == [[0], []]


def test_no_rank_idles_to_save_a_common_prefix():
    ids = [np.array([7] * 1000 + [row] * 100, np.int32) for row in range(8, 16)]
    data = [Example(1, ((TokenPath(each, np.arange(1100) > 1000),),)) for each in ids]
    packs = pack_examples(data, range(8), Batching(max_seq_len=4096, pack_multiple=4))
    assert [pack.tokens for pack in packs] == [1000 + 2 * 99] * 4


def test_an_example_over_the_limit_gets_a_pack_of_its_own():
    data = random_examples(np.random.default_rng(0), 5)
    assert len(pack_examples(data, range(5), Batching(max_seq_len=1, pack_multiple=4))) == 5


class Reading(Data):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


class Threads:
    """One of several ranks that are threads."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.count, self.slots, self.barrier = rank, len(slots), slots, barrier

    def sum(self, values):
        self.slots[self.rank] = values
        self.barrier.wait()
        total = np.sum(self.slots, axis=0)
        self.barrier.wait()
        return total


@pytest.mark.parametrize("size", [{"examples_per_step": 90}, {"packs_per_step": 12, "buffer_size": 25}])
def test_ranks_divide_the_planning_and_find_the_same_packs(size, monkeypatch):
    monkeypatch.setattr("paddle_post.packing.plan._GROUP_EXAMPLES", 10)
    examples, ranks = random_examples(np.random.default_rng(0), 200), 3
    batching = Batching(max_seq_len=150, pack_multiple=6, costs=Costs(0.1, 0.5), **size)

    def steps(*team):
        data = Reading(examples)
        plan = StepPlan(data, batching, 2, -1, *team)
        packs = [plan.packs(step, *team) for step in range(1, plan.total_steps + 1)]
        assert Counter(i for step in packs for pack in step for i in pack.examples) == dict.fromkeys(range(200), 2)
        return packs, data.reads

    slots, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(steps, (Threads(rank, slots, barrier) for rank in range(ranks))))
    alone, all_reads = steps()
    assert all(packs == alone and reads < 0.5 * all_reads for packs, reads in results)


@pytest.fixture(scope="module")
def hh(tmp_path_factory):
    flags = ["--model_name_or_path", smollm2(), "--cache_dir", str(tmp_path_factory.mktemp("cache"))]
    settings = load_settings([*flags, "--train_dataset_path", str(shared_file("data/hh_harmless_test.jsonl.gz"))])
    return load_datasets(settings, datetime.date.today(), train=True, dev=False).train


@pytest.mark.parametrize("examples", [128, 1024])
def test_ranks_get_equal_work_on_real_rows(hh, examples):
    def spread(batching):
        packs = StepPlan(hh, batching).packs(1)
        forests = [forest_of([hh[index] for index in pack.examples]) for pack in packs]
        works = np.array([np.sum(1 + (forest.positions + 1) / 500) for forest in forests])
        loads = [works[hand].sum() for hand in deal(packs, 8)]
        return np.ptp(loads) / np.mean(loads)

    by_tokens = Batching(max_seq_len=4096, examples_per_step=examples, pack_multiple=8)
    assert spread(replace(by_tokens, costs=Costs(attended=1 / 500))) < min(0.05, spread(by_tokens))


def test_real_rows_fill_their_packs(hh):
    plan = StepPlan(hh, Batching(max_seq_len=4096, buffer_size=len(hh)))
    assert np.mean([plan.packs(step)[0].tokens for step in range(1, plan.total_steps + 1)]) > 0.98 * 4096
