"""Stored runs and caches hold digests of a model's description, so it must outlive any change to the spec."""

from dataclasses import dataclass, replace

import pytest

from paddle_post.common.files import value_digest
from paddle_post.models.block_specs import BlockSpec
from paddle_post.models.description import stored_description
from paddle_post.models.families import parse_spec
from tests.models.published import PUBLISHED

# Commit 8fafbbb computed these. When one differs, fix `models/description.py`, and leave the digest as it is.
RELEASED = {
    "ERNIE-4.5-0.3B-PT": "e563935d7275",
    "ERNIE-4.5-21B-A3B-PT": "7512f763d2d6",
    "gemma-3-1b-it": "da378eaba7f7",
    "gemma-3-4b-it": "69a52b22ad0a",
    "Phi-3.5-mini-instruct": "9359e1e6dec0",
    "Phi-4-mini-instruct": "d699bbb99af3",
    "OLMo-2-0425-1B-Instruct": "4b52dc02eb33",
    "Olmo-3.1-32B-Instruct": "48ab9ebe2012",
    "GLM-4-9B-0414": "a424425c0258",
    "GLM-4.5-Air": "f11663717444",
    "SmolLM3-3B": "1979072d208e",
    "granite-3.1-1b-a400m-instruct": "64711f502700",
    "Qwen3-30B-A3B": "4cbeb48b0cf5",
    "Qwen1.5-MoE-A2.7B": "84dc94bbf8b8",
    "Mixtral-8x7B-v0.1": "17f5a9bda698",
    "DeepSeek-V3": "5e2c44fdcbd0",
    "Moonlight-16B-A3B-Instruct": "0e8c9acb05b0",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_published_model_is_described_as_it_was_released(name):
    spec = parse_spec(PUBLISHED[name], name)
    descriptions = [stored_description(each, full) for each in (spec, spec.with_reward_head()) for full in (0, 1)]
    assert value_digest(descriptions)[:12] == RELEASED[name]


def test_a_new_kind_of_block_is_described_by_its_values_and_not_by_its_field_names():
    @dataclass(frozen=True)
    class First(BlockSpec):
        size: int

    @dataclass(frozen=True)
    class Renamed(BlockSpec):
        units: int
        decay: float = 1.0

    def described(block):
        spec = parse_spec(PUBLISHED["gemma-3-1b-it"], "config.json")
        return stored_description(replace(spec, layers=(replace(spec.layers[0], feed_forward=block),)))

    assert described(First(8)) == described(Renamed(8))
    assert described(Renamed(4)) != described(Renamed(8)) != described(Renamed(8, decay=0.5))
