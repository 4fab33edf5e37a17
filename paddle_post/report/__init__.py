"""One HTML page about one run or several. Never imports Paddle."""

from paddle_post.report.page import write_report

__all__ = ["write_report"]
