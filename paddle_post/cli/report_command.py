"""The flags of `report`. It never imports Paddle."""

import argparse
import logging
from pathlib import Path

from paddle_post.common.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The output_dir of a run, finished or not.")
    parser.add_argument("--output", type=Path, metavar="FILE", required=True, help="The HTML file to write.")


def run(options: argparse.Namespace) -> None:
    from paddle_post.report import write_report  # not needed for --help

    verdicts, findings, pick = write_report(options.runs, options.output.expanduser())
    for name, verdict in verdicts:
        logger.log(logging.WARNING if verdict.warns else logging.INFO, "%s: %s", name, verdict)
    for name, finding in findings:
        logger.warning("%s: %s. %s", name, finding.title, finding.evidence)
    if pick:
        logger.info("%s", pick)
    logger.info("The report is in %s", options.output)
