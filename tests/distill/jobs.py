"""Distillation jobs on the tiny model, with a wider and deeper teacher."""

from tests.online import jobs as online

TEACHER = {"seed": 1, "hidden_size": 48, "num_hidden_layers": 3, "tie_word_embeddings": False}


def config(tiny, output, **changes):
    """With `distill_on` data the rows are conversations, and otherwise prompts."""
    keys = {"teacher_model_name_or_path": tiny.model(**TEACHER), "reward_funcs": None, "num_generations": None}
    if changes.get("distill_on") == "data":
        keys |= {"train_dataset_path": tiny.chats_path, "dev_dataset_path": tiny.chats_path, "max_seq_len": 200}
        keys |= {"max_completion_length": None, "log_completions": None, "global_batch_size": 5}
    return online.config(tiny, output, **keys | changes)


def run_job(tiny, output, callbacks=(), **changes):
    online.train(online.load_settings([str(config(tiny, output, **changes))], "distill"), callbacks)
    return output
