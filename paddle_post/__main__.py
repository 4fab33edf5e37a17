import sys

from paddle_post.cli import main

sys.exit(main())
