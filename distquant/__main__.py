"""Run the command line as `python -m distquant`."""

from distquant.cli import run_process

run_process()
