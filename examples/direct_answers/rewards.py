"""A reward function, with the signature that TRL's GRPOTrainer calls."""


def brevity(completions, **_):
    """A tenth off for every hundred characters."""
    texts = (reply if isinstance(reply, str) else reply[0]["content"] for reply in completions)
    return [-len(text) / 1000 for text in texts]
