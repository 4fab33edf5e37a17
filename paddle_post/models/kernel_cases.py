"""The Triton kernels that a model will use, as cases at the model's shapes. Importing this imports Triton."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from paddle_post.kernels.activation_spec import SILU
from paddle_post.kernels.cases import (
    activation,
    adamw,
    attention,
    convolution,
    decoding,
    experts,
    gated_norm,
    head,
    norm,
    quantized,
    sampling,
    scan,
)
from paddle_post.kernels.checking import KernelCase
from paddle_post.models.block_specs import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
)
from paddle_post.models.config import DecoderConfig
from paddle_post.models.hybrid_specs import LinearAttentionSpec, ShortConvolutionSpec
from paddle_post.ops.gpu.attention import flashmask_obstacle

_PACK_TOKENS, _DECODED_ROWS = 4096, 8


@dataclass(frozen=True)
class ModelCases:
    config: DecoderConfig
    tensor_ranks: int
    expert_ranks: int
    samples: bool

    def all(self) -> list[KernelCase]:
        cases = [*self._norms(), *self._head(), *self._adamw()]
        for layer in self.config.spec.layers:
            cases += self._attention(layer.mixer) if isinstance(layer.mixer, AttentionSpec) else []
            if isinstance(layer.mixer, ShortConvolutionSpec | LinearAttentionSpec):
                cases += self._convolution(layer.mixer)
            cases += self._linear_attention(layer.mixer) if isinstance(layer.mixer, LinearAttentionSpec) else []
            cases += self._quantized(layer.linears())
            cases += self._experts(layer.feed_forward) if isinstance(layer.feed_forward, ExpertsSpec) else []
            cases += self._activation(getattr(layer.feed_forward, "shared", layer.feed_forward))
        return list(dict.fromkeys(case.checkable() for case in cases))

    @property
    def _dtype(self) -> str:
        return self.config.precision.name

    def _norms(self) -> Iterator[KernelCase]:
        spec = self.config.spec
        for part in (*spec.parts(), spec.final_norm):
            if isinstance(part, NormSpec):
                case = norm.Norm(rows=_PACK_TOKENS // 8, width=part.size, offset=part.offset, dtype=self._dtype)
                case = replace(case, frozen=not self.config.table.trains(part.name))
                yield from [case, replace(case, adds_branch=True)] if part.size == spec.width else [case]

    def _adamw(self) -> Iterator[KernelCase]:
        if not self.config.frozen:
            for dtype, is_8bit in product(("float32", self._dtype), (False, True)):
                yield adamw.AdamWCase(dtype=dtype, is_8bit=is_8bit)

    def _head(self) -> Iterator[KernelCase]:
        config, spec = self.config, self.config.spec
        if spec.reward_head:
            return
        rows = -(-spec.vocab_size // self.tensor_ranks)
        case = head.HeadCase(vocabulary=rows, width=spec.width, dtype=config.head_precision.name)
        case = replace(case, soft_cap=spec.logit_soft_cap)
        yield from (replace(case, form=form) for form in ("two passes", "one pass", "frozen"))
        if self.samples:
            yield sampling.TokenDraws(vocabulary=spec.vocab_size)
            yield sampling.RepetitionPenalty(vocabulary=spec.vocab_size)

    def _attention(self, block: AttentionSpec) -> Iterator[KernelCase]:
        heads, kv_heads = block.heads // self.tensor_ranks, block.kv_heads // self.tensor_ranks
        shape: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "dim": block.head_dim, "dtype": self._dtype}
        value_dim = block.value_dim
        scores: dict[str, Any] = {"window": block.window, "sinks": block.sinks is not None, "soft_cap": block.soft_cap}
        is_plain = not any(scores.values()) and block.reuses is None
        if self.config.tiled_attention and (not is_plain or flashmask_obstacle(self._dtype, block.head_dim, value_dim)):
            yield attention.ForestAttention(tokens=_PACK_TOKENS, value_dim=value_dim, **scores, **shape)
        if not self.samples:
            return
        if isinstance(block, LatentAttentionSpec):
            (_, rotated), (_, latent) = block.cache(1).shapes
            yield decoding.PagedAttention(heads=heads, kv_heads=1, dim=rotated, latent_dim=latent, dtype=self._dtype)
            yield decoding.CacheWrite(kv_heads=1, dim=rotated, value_dim=latent, dtype=self._dtype)
            return
        yield decoding.PagedAttention(**scores, **shape)
        yield decoding.CacheWrite(kv_heads=kv_heads, dim=block.head_dim, value_dim=value_dim, dtype=self._dtype)
        yield decoding.CacheAppend(
            pairs=block.rope.dim // 2 if block.rope else 0,
            interleaved=bool(block.rope and block.rope.interleaved),
            bias=block.qkv.bias,
            norm_offset=block.q_norm.offset if block.q_norm else None,
            **shape,
        )

    def _convolution(self, block: ShortConvolutionSpec | LinearAttentionSpec) -> Iterator[KernelCase]:
        past, channels = block.cache(self.tensor_ranks).shapes[0]
        shape: dict[str, Any] = {"channels": channels, "taps": past + 1, "dtype": self._dtype}
        shape |= {"bias": block.conv_bias is not None, "silu": isinstance(block, LinearAttentionSpec)}
        case = convolution.ForestConvolution(frozen=not self.config.table.trains(block.conv.name), **shape)
        yield case
        if self.samples:
            yield from (replace(case, prefills=True), convolution.ConvolutionStep(**shape))

    def _linear_attention(self, block: LinearAttentionSpec) -> Iterator[KernelCase]:
        heads = block.local_heads(self.tensor_ranks)
        yield scan.ForestScan(heads=heads, tokens=_PACK_TOKENS, prefills=self.samples, dtype=self._dtype)
        if self.samples:
            yield scan.ScanStep(heads=heads, dtype=self._dtype)
        values = heads.heads * heads.value_dim
        yield gated_norm.GatedNorm(
            rows=_PACK_TOKENS // 8,
            width=values,
            group=heads.value_dim if heads.is_delta else values // heads.key_heads,
            gate_first=not heads.is_delta,
            frozen=not self.config.table.trains(block.norm.name),
            dtype=self._dtype,
        )

    def _bits(self, linear: LinearSpec) -> int | None:
        form = self.config.table.quantization_of(linear)
        return None if form is None else 8 // form.numbers_a_code

    def _quantized(self, linears: list[LinearSpec]) -> Iterator[KernelCase]:
        for linear in linears:
            if (bits := self._bits(linear)) and not linear.experts:
                outputs = linear.outputs // (self.tensor_ranks if linear.split == "column" else 1)
                inputs = linear.local_inputs(self.tensor_ranks)
                yield quantized.QuantizedCase(bits=bits, outputs=outputs, inputs=inputs, dtype=self._dtype)

    def _activation(self, block: object) -> Iterator[KernelCase]:
        if isinstance(block, MLPSpec) and block.activation != SILU:
            units = block.down.local_inputs(self.tensor_ranks)
            yield activation.ActivationCase(units=units, activation=block.activation, dtype=self._dtype)

    def _experts(self, block: ExpertsSpec) -> Iterator[KernelCase]:
        config, down = self.config, block.experts.down
        shape: dict[str, Any] = {"width": config.spec.width, "chosen": block.chosen, "dtype": self._dtype}
        names = ("scoring", "least_total", "scale", "groups", "chosen_groups")
        routing = {name: getattr(block, name) for name in names}
        is_adapted = config.lora and config.lora.modules & {down.fused_name, block.experts.gate_up.fused_name}
        for tokens in [_PACK_TOKENS, *[_DECODED_ROWS] * self.samples]:
            has_bias = block.correction_bias is not None
            yield experts.RouterCase(tokens=tokens, count=block.count, has_bias=has_bias, **routing, **shape)
            case = experts.ExpertsCase(
                tokens=tokens,
                units=down.local_inputs(self.tensor_ranks),
                count=block.count // self.expert_ranks,
                activation=block.experts.activation,
                has_biases=down.bias,
                rank=config.lora.rank if config.lora and is_adapted else 0,
                bits=self._bits(down),
                trains=tokens == _PACK_TOKENS and not config.frozen,
                **shape,
            )
            # An expert rank gets each row once, already chosen, and leaves the weights to the rank that sent it.
            yield replace(case, chosen=1, is_weighted=False) if self.expert_ranks > 1 else case
