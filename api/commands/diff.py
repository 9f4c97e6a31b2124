"""`torusplan diff`: how two saved plans differ."""

import argparse

from torusplan.commands.outputs import check_outputs, deliver
from torusplan.reports.diff import Diff
from torusplan.reports.files import read_summary


def run(options: argparse.Namespace) -> None:
    """Print or write the differences."""
    check_outputs(options, [options.before, options.after])
    deliver(Diff(read_summary(options.before), read_summary(options.after)), options)
