"""The tile sizes that `tune` tries, on real models' shapes."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from paddle_post.kernels.attention_tiles import ForestTiling
from paddle_post.kernels.cases import convolution, gated_norm, norm, scan
from paddle_post.kernels.cases.attention import ForestAttention
from paddle_post.kernels.cases.decoding import PagedAttention
from paddle_post.kernels.cases.experts import ExpertsCase
from paddle_post.kernels.cases.head import HeadCase
from paddle_post.kernels.cases.quantized import QuantizedCase
from paddle_post.kernels.cases.sampling import TokenDraws
from paddle_post.kernels.device import Device
from paddle_post.kernels.scan_layout import ForestSegments
from paddle_post.kernels.scan_tiles import ScanTile
from paddle_post.kernels.tiles import MatmulTile
from tools.kernels.tuning import Sweep, Variant


@dataclass(frozen=True, kw_only=True)
class _Replies(ForestAttention):
    """Two prompts, each with four replies that are together as long as it is."""

    tokens: int = 8000

    def forest(self) -> tuple[np.ndarray, np.ndarray]:
        place, reply = np.arange(self.tokens) % (self.tokens // 2), self.tokens // 16
        prompt = 4 * reply
        ends = np.where(place < prompt, 2 * prompt, (place // reply + 1) * reply) + np.arange(self.tokens) - place
        return ends.astype(np.int32), np.where(place < prompt, place, prompt + place % reply).astype(np.int32)


def _attention() -> list[Sweep]:
    def sweeps(case: ForestAttention, **tilings: str) -> list[Sweep]:
        """A tiling is written as its fields, with slashes between them."""
        return [
            Sweep(
                case,
                (f"attention_{direction}",),
                [
                    {f"attention_tiles.{direction}_tiling": ForestTiling._make([*map(int, each.split("/")), 0, 0][:6])}
                    for each in listed.split()
                ],
            )
            for direction, listed in tilings.items()
        ]

    return [
        *sweeps(
            _Replies(heads=32, kv_heads=8, dim=128),
            forward="128/64/8/3 64/64/4/3 64/64/4/2 128/128/8/2 128/64/4/2 128/32/4/3 128/64/8/2 64/32/4/3",
            backward="64/64/4/2 64/32/4/3 128/32/8/3 128/64/8/2 64/64/4/2/1 128/64/8/4 128/128/8/2/1 64/64/4/3",
        ),
        *sweeps(
            _Replies(heads=16, kv_heads=8, dim=256, window=1024),
            forward="128/64/8/2 64/32/4/2 64/64/4/3 128/32/8/4 64/32/4/3",
            backward="64/64/4/2/1 64/32/4/2/1 64/64/8/2 128/32/8/2/1 64/32/8/3",
        ),
        *sweeps(
            _Replies(heads=32, kv_heads=32, dim=192, value_dim=128),
            forward="128/128/8/2 64/64/4/2 128/64/8/4 64/32/4/3 128/64/8/2",
            backward="128/64/8/2 128/64/8/3/1 64/32/4/3 128/32/8/4 128/64/8/3",
        ),
        *sweeps(
            _Replies(heads=64, kv_heads=8, dim=64),
            forward="128/64/4/3 64/64/4/3 64/128/4/3 128/64/8/3 128/128/4/2",
            backward="64/64/4/3 128/32/4/3 64/128/4/2 128/128/8/2 64/32/4/3",
        ),
    ]


def _experts() -> list[Sweep]:
    # A quarter of Qwen3-30B-A3B's experts and tokens, so that many processes fit on the card.
    case = ExpertsCase(tokens=4096, width=2048, units=768, count=32, chosen=8)
    kernels = ("grouped_glu", "grouped_product", "grouped_glu_gradient", "grouped_weight_gradient")
    dense = [(256, 64, 8, 4), (256, 64, 8, 3), (128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 4), (128, 32, 4, 4)]
    dense += [(128, 64, 4, 2), (128, 32, 8, 5), (256, 32, 8, 5), (64, 64, 4, 4), (128, 64, 8, 2)]
    few = product((32, 64, 128), (128, 256), (4,), (3, 5))
    return [
        Sweep(case, kernels, [{"grouped.dense_tile": MatmulTile(128, *sizes)} for sizes in dense]),
        Sweep(
            replace(case, tokens=2, trains=False),
            kernels,
            [{"grouped.streaming_tile": MatmulTile(16, *sizes)} for sizes in few],
        ),
    ]


def _decoding() -> list[Sweep]:
    def variants(*tiles: tuple[int, int, int, int]) -> list[Variant]:
        return [{"decoding_schedule._tile": tile} for tile in tiles]

    kernels = ("_attend_to_pages", "_join_parts")
    llama = PagedAttention(heads=32, kv_heads=8, dim=128, common=0, ragged=False, padding=0, prompt=0, reply=4096)
    apart, shared = replace(llama, groups=(1,) * 64), replace(llama, groups=(8,), prompt=4096, reply=16)
    narrow = variants((16, 64, 4, 5), (32, 64, 4, 5), (32, 32, 4, 5), (32, 128, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3))
    narrow += variants((64, 32, 4, 5), (64, 128, 4, 5))
    narrow += [{"decoding_schedule._PROGRAMS_PER_PROCESSOR": count} for count in (2, 4, 12)]
    narrow += [{"decoding_schedule._SHORTEST_TASK": length} for length in (64, 128, 512)]
    wide = variants((16, 32, 4, 5), (16, 64, 4, 3), (32, 64, 4, 3), (64, 32, 4, 5), (32, 32, 8, 5), (64, 64, 4, 3))
    latent = variants((16, 32, 4, 5), (16, 32, 4, 3), (16, 64, 8, 3), (32, 32, 4, 3), (64, 32, 8, 5), (64, 64, 8, 3))
    return [
        *(Sweep(case, kernels, narrow) for case in (apart, shared, replace(shared, groups=(8,) * 16))),
        Sweep(replace(apart, heads=16, dim=256, groups=(1,) * 32), kernels, wide),
        Sweep(replace(apart, heads=16, kv_heads=1, dim=64, latent_dim=512), kernels, latent),
    ]


def _quantized() -> list[Sweep]:
    tiles = [(16, 256, 4, 3), (32, 128, 4, 4), (64, 128, 4, 3), (64, 256, 8, 3), (32, 512, 8, 2), (128, 128, 8, 3)]
    return [
        Sweep(
            QuantizedCase(bits=bits, outputs=2 * 14336, inputs=4096),
            ("quantized_product", "widen_weight"),
            [{"quantized.streaming_tile": MatmulTile(16, *sizes)} for sizes in tiles],
        )
        for bits in (4, 8)
    ]


def _head() -> list[Sweep]:
    case = HeadCase(vocabulary=128_256, width=256, tokens=2048, form="one pass")
    sizes = [(8192, 8), (4096, 8), (16384, 32), (8192, 32), (4096, 16), (2048, 4), (16384, 16), (2048, 8)]
    return [Sweep(case, ("_head_softmax",), [{"head._TILE": tile, "head._WARPS": warps} for tile, warps in sizes])]


def _norm() -> list[Sweep]:
    variants: list[Variant] = [{"norm._TILE": 2048}, {"norm._TILE": 8192}]
    variants += [{"norm._PROGRAMS_PER_PROCESSOR": count} for count in (1, 2, 8)]
    return [Sweep(case, ("norm_forward", "norm_backward", "norm_weight_gradient"), variants) for case in norm.MODELS]


def _sampling() -> list[Sweep]:
    sizes = [(8192, 32), (4096, 32), (2048, 8), (8192, 16), (2048, 16)]
    variants: list[Variant] = [{"sampling._BLOCK": block, "sampling._WARPS": warps} for block, warps in sizes]
    return [
        Sweep(TokenDraws(vocabulary=151936, settings=(settings,) * 8), ("_sample",), variants)
        for settings in ((1, 0, 1, 0), (0.6, 20, 0.8, 0))
    ]


@dataclass(frozen=True, kw_only=True)
class _TwoSequences(scan.ForestScan):
    tokens: int = 8192

    def forest(self, device: Device) -> ForestSegments:
        parents = np.arange(self.tokens, dtype=np.int32) - 1
        parents[self.tokens // 2] = -1
        return ForestSegments(parents, parents[:0], device.upload)


def _scan() -> list[Sweep]:
    def variants(*tiles: tuple[int, ...]) -> list[Variant]:
        return [{"scan_tiles._tile": ScanTile(*tile)} for tile in tiles]

    kernels = ("scan_states", "scan_outputs", "scan_state_gradients", "scan_key_gradients")
    delta = variants((64, 4, 3, 2), (32, 4, 3, 2), (32, 4, 2, 1), (128, 8, 2, 2), (64, 8, 2, 2))
    mamba = variants((64, 4, 3, 8), (64, 4, 2, 4), (32, 4, 3, 8), (64, 8, 3, 16), (32, 4, 2, 2))
    steps = variants((16, 4, 1), (64, 4, 1), (32, 2, 1), (64, 8, 1), (16, 1, 1))
    return [
        Sweep(_TwoSequences(heads=scan.QWEN3_5_35B), (*kernels, "delta_pair_gradients"), delta),
        Sweep(_TwoSequences(heads=scan.NEMOTRON_H_8B), (*kernels, "mamba_pair_gradients"), mamba),
        Sweep(scan.ScanStep(heads=scan.QWEN3_5_35B, tokens=128), ("scan_step",), steps),
    ]


def _convolution() -> list[Sweep]:
    tiles = [(8, 256, 4), (16, 128, 4), (32, 64, 4), (4, 512, 4), (8, 128, 2), (4, 256, 1), (16, 64, 4), (8, 64, 1)]
    kernels = ("conv_forward", "conv_activation_gradients", "conv_input_gradients")
    return [Sweep(convolution.MODELS[0], kernels, [{"convolution._tile": tile} for tile in tiles])]


def _gated_norm() -> list[Sweep]:
    variants: list[Variant] = [{"gated_norm._TILE": 1024}, {"gated_norm._TILE": 4096}]
    return [Sweep(gated_norm.MODELS[0], ("gated_norm_forward", "gated_norm_backward"), variants)]


def real() -> dict[str, list[Sweep]]:
    return {
        sweeps.__name__[1:]: sweeps()
        for sweeps in (
            _attention,
            _experts,
            _decoding,
            _head,
            _quantized,
            _norm,
            _sampling,
            _scan,
            _convolution,
            _gated_norm,
        )
    }


def toy() -> dict[str, list[Sweep]]:
    """The first variant of each kind, on a shape that the interpreter can run."""
    from paddle_post.kernels.checking import case_modules

    modules = case_modules()
    return {
        name: [
            first._replace(
                case=next(case for case in modules[name].SMALL if isinstance(first.case, type(case))),
                variants=first.variants[:1],
            )
        ]
        for name, (first, *_) in real().items()
    }
