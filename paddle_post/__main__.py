import sys

from paddle_post.cli import program

sys.exit(program())
