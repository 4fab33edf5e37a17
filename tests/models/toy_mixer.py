"""A mixer with state that the product knows nothing of: a short convolution, then a decayed sum over ancestors.

It is all that a new mixer takes: a spec, a family and a layer.
"""

from dataclasses import dataclass

import paddle

from paddle_post.models.decoder import MIXERS
from paddle_post.models.families import FAMILIES, Family, dense, layers
from paddle_post.models.linear import Linear
from paddle_post.models.mixers import Mixer
from paddle_post.models.spec import CacheSpec, LinearSpec, MixerSpec, TensorSpec

CHANNELS = 24


@dataclass(frozen=True)
class DecayedSumSpec(MixerSpec):
    project: LinearSpec  # to values and gates
    taps: TensorSpec
    decay: TensorSpec
    out: LinearSpec

    def cache(self, tensor_ranks):
        """The last token's projections, and the sum."""
        return CacheSpec.state((self.project.outputs // tensor_ranks,), (self.out.inputs // tensor_ranks,))


def toy_layer(config, index, name):
    if index in config.values["attention_layers"]:
        return dense.llama(config, index, name)
    width, module = config.count("hidden_size"), f"{name}.self_attn"
    mixer = DecayedSumSpec(
        project=LinearSpec("column", width, layers.modules(module, value_proj=CHANNELS, gate_proj=CHANNELS)),
        taps=TensorSpec(f"{module}.conv.weight", (2 * CHANNELS, 1, 2), split=(CHANNELS, CHANNELS)),
        decay=TensorSpec(f"{module}.decay", (CHANNELS,), split=(CHANNELS,)),
        out=LinearSpec("row", CHANNELS, layers.modules(module, out_proj=width)),
    )
    return layers.layer(config, name, mixer)


class DecayedSum(Mixer):
    def __init__(self, config, spec, index):
        super().__init__(config, index)
        self.project, self.out = Linear(config, spec.project), Linear(config, spec.out)
        self.taps, self.decay = config.tensor(spec.taps), config.tensor(spec.decay)

    def mix(self, hidden, context):
        return self.recur(context, self.scan, self.project(hidden, context.positions).astype("float32"))

    def scan(self, parents, starts, ends, projected):
        decay, (earlier, latest) = paddle.nn.functional.sigmoid(self.decay), self.taps.squeeze(1).unbind(1)
        states, outputs, starts = [], [], list(zip(*(start.unbind() for start in starts), strict=True))
        for x, parent in zip(projected.unbind(), parents.tolist(), strict=True):
            previous, total = states[parent] if parent >= 0 else starts[-1 - parent]
            value, gate = (earlier * previous + latest * x).chunk(2)
            states.append((x, decay * total + value))
            outputs.append(states[-1][1] * paddle.nn.functional.sigmoid(gate))
        return paddle.stack(outputs), [paddle.stack([states[end][part] for end in ends]) for part in range(2)]


def register(setitem=dict.__setitem__):
    setitem(FAMILIES, "toy", Family("Toy", toy_layer))
    setitem(MIXERS, DecayedSumSpec, DecayedSum)
