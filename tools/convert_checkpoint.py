"""The same as `paddle-post convert`."""

import sys

from paddle_post.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
