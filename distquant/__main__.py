from distquant.cli import run_process

run_process()
