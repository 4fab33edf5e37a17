"""The ops of mixers with state."""

from paddle_post.ops.recurrence import (
    causal_conv,
    causal_conv_step,
    gated_rms_norm,
    linear_attention,
    linear_attention_step,
)

__all__ = ["causal_conv", "causal_conv_step", "gated_rms_norm", "linear_attention", "linear_attention_step"]
