"""A list of trials as a table for the terminal, CSV, JSON and one offline page."""

from distquant.evaluation.report.page import write_report
from distquant.evaluation.report.tables import terminal_table, write_tables

__all__ = ["terminal_table", "write_report", "write_tables"]
