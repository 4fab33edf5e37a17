"""What to say of an unknown key. A wrong hint gets followed, so a key is named only for a slip or a known name."""

from collections.abc import Collection

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.other_trainers import NO_KEY, OUR_KEY
from paddle_post.arguments.paddleformers.keys import THEIR_KEYS
from paddle_post.arguments.paddlenlp_keys import ALIASES, known_keys
from paddle_post.arguments.spelling import misspelt
from paddle_post.arguments.tasks import TASKS


def advice(unknown: Entry, task: str, known: Collection[str]) -> str:
    if owners := _owners(unknown.key):
        return f"It is a key of {owners}, not of {task}. Remove it."
    if unknown.key.lower() in NO_KEY:
        return NO_KEY[unknown.key.lower()]
    if unknown.key in THEIR_KEYS and unknown.key not in OUR_KEY:
        return "It is a key of PaddleFormers or ERNIEKit, read only where the config's stage is SFT or DPO. Remove it."
    name, note = OUR_KEY.get(unknown.key.lower()) or (misspelt(unknown.key, known), "")
    if name is None and isinstance(unknown.value, dict):
        return f"Keys are not nested; if this is a section of a file in configs/, use `--configs {unknown.key}`."
    if name and name in known:
        return f"The nearest known key is {ALIASES[task].get(name, name)}. {note}".rstrip()
    if name and (owners := _owners(name)):
        return f"Here that is {name}, a key of {owners}, not of {task}. Remove it."
    return f"Remove it; `paddle-post {task} --help` lists the keys."


def _owners(key: str) -> str:
    return " and ".join(task for task in TASKS if key in known_keys(task))
