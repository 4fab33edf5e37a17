"""Run by the interpreter that has PaddleNLP: what its users would write. Writes what each case found to found.json."""

import json
import os
import re
import signal
import sys
import threading
import traceback
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, fields
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from pathlib import Path
from unittest.mock import patch

MODEL, PAIRS, CHATS, MANUAL = sys.argv[1:]
FETCHED = []


class Files(SimpleHTTPRequestHandler):
    """Stands in for PaddleNLP's server, and for a Hugging Face that has no model."""

    def send_head(self):
        if self.path.endswith("org/failing/chat_template.jinja"):
            return self.send_error(500)
        self.path = self.path.replace("org/failing", "org/tiny")
        return super().send_head()

    def log_request(self, code="-", size="-"):
        if self.command == "GET" and code == 200:
            FETCHED.append(self.path.rpartition("/")[2])

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory="served"))
threading.Thread(target=server.serve_forever, daemon=True).start()
address = f"http://127.0.0.1:{server.server_port}"
os.environ |= dict.fromkeys(("PPNLP_ENDPOINT", "COMMUNITY_MODEL_PREFIX", "HF_ENDPOINT"), address)
os.environ.pop("HF_HUB_OFFLINE", None)

from paddlenlp.trainer import EarlyStoppingCallback, TrainerCallback, TrainingArguments  # noqa: E402
from paddlenlp.trainer.trainer_callback import PrinterCallback, ProgressCallback  # noqa: E402
from paddlenlp.trl import SFTConfig  # noqa: E402

import paddle_post as post  # noqa: E402
from paddle_post.arguments.paddlenlp_keys import known_keys  # noqa: E402


@dataclass
class ScriptArguments(TrainingArguments):
    beta: float = 0.1
    global_batch_size: int = 8
    note: str = ""


def dpo(output, *callbacks, model=MODEL, **keys):
    arguments = ScriptArguments(output, **{"learning_rate": 1e-3, "logging_steps": 1, "report_to": "none"} | keys)
    data = post.DPODataArgument(train_dataset_path=PAIRS, dev_dataset_path=PAIRS, cache_dir="cache")
    return post.DPOTrainer(post.DPOModelArgument(model_name_or_path=model), data, arguments, callbacks=callbacks)


def refusal(make):
    try:
        make().train()
    except (post.InputError, post.RunError) as error:
        return str(error)


def arguments():
    keys = {"adam_epsilon": 1e-5, "weight_decay": 0.1, "lr_scheduler_type": "cosine", "warmup_ratio": 0.3}
    with redirect_stderr(StringIO()) as said:
        dpo("arguments", beta=0.3, num_train_epochs=2, report_to=None, fp16_opt_level="O2", note="x", **keys).train()
    return said.getvalue()


def unclassified_fields():
    return [field.name for field in fields(TrainingArguments) if field.name not in known_keys("dpo")]


def sft_config():
    data = post.SFTDataArgument(train_dataset_path=CHATS, cache_dir="cache", max_seq_len=300)
    config = SFTConfig("sft", max_steps=2, per_device_train_batch_size=1, report_to="none")
    return post.SFTTrainer(post.SFTModelArgument(model_name_or_path=MODEL), data, config).train()


def refusals():
    class Scaler(TrainerCallback):
        def on_optimizer_begin(self, args, state, control, **kwargs): ...

    class Cutter(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = True

    return [
        refusal(lambda: dpo("refused", dataloader_drop_last=True)),
        refusal(lambda: dpo("refused", lr_scheduler_type="polynomial", optim="adamw_mini")),
        refusal(lambda: dpo("refused", Scaler())),
        refusal(lambda: dpo("refused", Cutter())),
    ]


def events():
    seen = []

    class Recorder(TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **kwargs):
            seen.append([type(args).__name__, state.max_steps, len(model.parameters()) > 0])

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 2
            return control

        def on_save(self, args, state, control, **kwargs):
            seen.append(["saved", state.global_step, os.listdir(args.output_dir).count("checkpoint-2")])

        def on_log(self, args, state, control, logs=None, **kwargs):
            seen.append([state.global_step, logs.pop("loss")])

        def on_epoch_end(self, args, state, control, **kwargs):
            seen.append(["epoch", state.epoch])

    dpo("events", Recorder, PrinterCallback(), ProgressCallback()).train()
    return seen


def early_stopping():
    class Preempt(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    keys = {"evaluation_strategy": "steps", "save_steps": 1, "max_steps": 9, "load_best_model_at_end": True}
    keys["greater_is_better"] = True  # the loss falls, so nothing beats step 1
    with suppress(SystemExit):
        dpo("early", EarlyStoppingCallback(2), Preempt, **keys).train()
    return dpo("early", EarlyStoppingCallback(2), **keys).train()


def model_names():
    losses = [
        dpo(f"named-{n}", model=name).train()["loss"] for n, name in enumerate(["org/tiny", "paddlenlp:org/tiny"])
    ]
    unknown = [refusal(partial(dpo, "unknown", model=name)) for name in ("org/absent", "paddlenlp:org/absent")]
    found = {"losses": losses, "local": dpo("local").train()["loss"], "fetched": list(FETCHED), "unknown": unknown}
    return found | {"failing": refusal(partial(dpo, "failing", model="paddlenlp:org/failing"))}


def manual():
    (example,) = re.findall(r"```python\n(.*?)```", Path(MANUAL).read_text(), re.DOTALL)
    with patch("paddle_post.arguments.settings.user_cache_path", Path):
        exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL), {"__name__": "__main__"})
    return json.loads(Path("output/mine/args.json").read_text())


found = {}
for case in (arguments, unclassified_fields, sft_config, refusals, events, early_stopping, model_names, manual):
    try:
        found[case.__name__] = {"value": case()}
    except Exception:
        found[case.__name__] = {"error": traceback.format_exc()}
Path("found.json").write_text(json.dumps(found))
