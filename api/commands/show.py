"""`torusplan show`: the report of a saved plan."""

import argparse

from torusplan.commands.outputs import check_outputs, deliver
from torusplan.reports.files import read_summary
from torusplan.reports.report import Report


def run(options: argparse.Namespace) -> None:
    """Print or write the report."""
    check_outputs(options, [options.file])
    deliver(Report(read_summary(options.file)), options)
