"""`python llm/run_sft.py args.json`, alone or under `python -m paddle.distributed.launch`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

from paddle_post.cli import program

if __name__ == "__main__":
    sys.exit(program(["sft", *sys.argv[1:]]))
