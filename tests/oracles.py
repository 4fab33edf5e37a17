"""Tokens and log-probs by transformers alone."""

import torch


def reply_tokens(tokenizer, conversation):
    """The ids before the last turn's content, and that content with its end token."""

    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"]

    prompt, whole = ids(conversation[:-1], add_generation_prompt=True), ids(conversation)
    assert whole[: len(prompt)] == prompt and whole[-2] == tokenizer.eos_token_id
    return prompt, whole[len(prompt) : -1]


def sequence_logp(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(reply)), reply].sum()
