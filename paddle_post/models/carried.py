"""What a pass carries beside the residual stream: each layer's embedding, and keys and values that layers reuse.

The embedding and each chunk of a pipeline hand on one float32 matrix. It has a row for each token, and the same width
after every chunk, as Fleet's schedules need.
"""

import paddle
from paddle import Tensor

from paddle_post.models.config import DecoderConfig


class Carried:
    def __init__(self, config: DecoderConfig, x: Tensor) -> None:
        """`x` is the embedding's result, or the previous chunk's."""
        self._config, self._rows, spec = config, x.shape[0], config.spec
        self.hidden, self.layer_inputs, self.keys_and_values = x, list[Tensor](), dict[int, tuple[Tensor, ...]]()
        ranks = config.tensor_parallel
        self._widths = spec.carried_widths(ranks.degree, ranks.splits_tokens)
        if x.shape[1] == spec.width:
            return
        inputs = spec.layer_embeddings.count if spec.layer_embeddings else 0
        widths = self._widths if x.shape[1] == sum(self._widths) else self._widths[: 1 + inputs]
        self.hidden, *rest = (part.contiguous() for part in x.split(widths, axis=1))
        self.layer_inputs, pairs = rest[:inputs], rest[inputs:]
        for layer, *pair in zip(spec.reused, pairs[::2], pairs[1::2], strict=False):
            shape = spec.layers[layer].mixer.cache(ranks.degree).shapes[0]
            self.keys_and_values[layer] = tuple(x.astype(config.precision.dtype).reshape([-1, *shape]) for x in pair)

    def joined(self, hidden: Tensor) -> Tensor:
        """For the next chunk. Zeros stand for the tokens that `hidden` has left behind, and for keys still to come."""
        if hidden.shape[0] < self._rows:
            hidden = paddle.concat([hidden, paddle.zeros([self._rows - hidden.shape[0], hidden.shape[1]])])
        if len(self._widths) == 1:
            return hidden
        pairs = (x for layer in sorted(self.keys_and_values) for x in self.keys_and_values[layer])
        parts = [hidden, *self.layer_inputs, *(x.astype("float32").reshape([self._rows, -1]) for x in pairs)]
        parts += [paddle.zeros([self._rows, width]) for width in self._widths[len(parts) :]]
        return paddle.concat(parts, axis=1)
