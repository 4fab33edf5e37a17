"""The tuned CPU forms of the ops: C++ kernels over Paddle's own buffers."""
