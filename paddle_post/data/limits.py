"""Limits far above real data. They turn a runaway row into a quick refusal."""

ROW_CHARACTERS = 16_000_000
NESTING = 200
MESSAGES = 2_000  # in one conversation
REPLIES = 1_000  # to one prompt
