"""From files to token paths: readers, formats, chat templates and the prepared store. Never imports Paddle."""

from paddle_post.data.datasets import REPORT_FILES, Datasets, load_datasets
from paddle_post.data.display import example_record, render_example
from paddle_post.data.example import Example, Reply, TokenPath
from paddle_post.data.preparation import prepare
from paddle_post.data.store import PreparedData
from paddle_post.data.tokenizer import ChatTokenizer
from paddle_post.data.tokenizer_files import TOKENIZER_FILES

__all__ = [
    "REPORT_FILES",
    "TOKENIZER_FILES",
    "ChatTokenizer",
    "Datasets",
    "Example",
    "PreparedData",
    "Reply",
    "TokenPath",
    "example_record",
    "load_datasets",
    "prepare",
    "render_example",
]
