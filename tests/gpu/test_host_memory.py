"""What `offload_optim` pins, and the refusal of a job whose node cannot hold it."""

import math

import pytest

from paddle_post.common import machine
from paddle_post.common.errors import InputError
from paddle_post.models.families import parse_spec
from paddle_post.models.lora import Lora
from paddle_post.parallel.layout import Layout
from paddle_post.training.start.host_memory import check_offload, least_node_bytes, offloaded_bytes
from tests.gpu.stand_ins import Gpu
from tests.models.published import PUBLISHED

GIB = 2**30
SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, **SIZES}
SPEC = parse_spec(LLAMA_8B, "")
PARAMETERS, TABLE, NORMS = 8_030_261_248, 128256 * 4096, 65 * 4096


@pytest.fixture
def node(monkeypatch, tmp_path):
    def having(gibibytes, ranks=1, container="max"):
        (tmp_path / "memory.max").write_text(f"{container}\n")
        monkeypatch.setattr(machine, "_CONTAINER_LIMIT", tmp_path / "memory.max")
        monkeypatch.setattr(machine, "node_bytes", lambda: int(gibibytes * GIB))
        monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))

    return having


def test_each_layout_divides_the_moments():
    def numbers(spec=SPEC, lora=None, **degrees):
        return [size / 8 for size in offloaded_bytes(spec, lora, Layout(**degrees))]

    assert numbers() == numbers(data=4) == [PARAMETERS]
    assert numbers(sharding=4, sharding_stage=1) == [PARAMETERS / 4]
    assert numbers(tensor=2) == [(PARAMETERS + NORMS) / 2]
    halves = [(PARAMETERS - 4096) / 2, (PARAMETERS + 4096) / 2]
    tied = parse_spec(LLAMA_8B | {"tie_word_embeddings": True}, "")
    assert numbers(pipeline=2) == numbers(tied, pipeline=2) == halves and numbers(tied) == [PARAMETERS - TABLE]
    lora = Lora(8, 16, 0, False, frozenset(SPEC.modules()), frozenset())
    assert numbers(lora=lora) == [20_971_520]  # as peft counts it


@pytest.mark.parametrize("name", ["granite-3.1-1b-a400m-instruct", "Qwen3-30B-A3B"])
def test_expert_and_context_ranks_divide_the_moments(name):
    spec = parse_spec(PUBLISHED[name], "")
    total = 8 * sum(map(math.prod, spec.tensor_shapes().values()))
    experts = 8 * sum(linear.inputs * linear.outputs for linear in spec.linears() if linear.experts)
    assert offloaded_bytes(spec, None, Layout(data=4, expert=4)) == [total - experts * 3 / 4]
    assert offloaded_bytes(spec, None, Layout(sharding=4, sharding_stage=1, expert=2, context=2)) == [total / 8]
    lora = Lora(8, 16, 0, False, frozenset(spec.adaptable()), frozenset())
    assert offloaded_bytes(spec, lora, Layout()) == [8 * sum(map(math.prod, lora.tensor_shapes(spec).values()))]


@pytest.mark.parametrize(
    ("ram", "layout", "container", "words"),
    [
        (96, Layout(), "max", r"(?s)61.0 GiB.*50% of this node's 96.0 GiB.*pinned_memory_to_use=0.64 "),
        (256, Layout(data=8), "max", r"(?s)488.2 GiB on this node.*256.0 GiB.*stage1"),
        (256, Layout(), 32 * GIB, "may use 32.0 GiB"),
    ],
)
def test_moments_that_cannot_be_pinned_are_refused(node, ram, layout, container, words):
    node(ram, layout.ranks, container)
    with pytest.raises(InputError, match=words):
        check_offload(offloaded_bytes(SPEC, None, layout), layout, 0.5)


@pytest.mark.parametrize(
    ("layout", "share"), [(Layout(), 0.5), (Layout(), 0.64), (Layout(sharding=8, sharding_stage=1), 0.5)]
)
def test_the_least_node_is_just_enough(node, layout, share):
    offloaded = offloaded_bytes(SPEC, None, layout)
    least = least_node_bytes(offloaded, layout.ranks, share) / GIB
    node(least + 0.01, layout.ranks)
    check_offload(offloaded, layout, share)
    node(least - 0.01, layout.ranks)
    with pytest.raises(InputError):
        check_offload(offloaded, layout, share)


def test_the_refusal_comes_before_any_weights_load_or_files_are_written(node, tiny, tmp_path, monkeypatch):
    node(1e-4)
    monkeypatch.delattr("paddle_post.training.trainer.build_engine")
    with Gpu().installed(), pytest.raises(InputError, match="offload_optim: false"):
        tiny.train(tmp_path / "run", offload_optim=True)
    assert not list(tmp_path.glob("run/*.json"))
