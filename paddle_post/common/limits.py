"""Sizes that both the ops and the planner, which has no Paddle, must know."""

# Without use_flash_attention, the longest pack whose attention is one square matrix.
SQUARE_TOKENS = 1024
