"""Text to calibrate and evaluate on. `datasets` is imported only once something is read."""

from distquant.data.sources import Texts, is_local
from distquant.data.tokens import calibration_rows, evaluation_windows, tokenize_rows

__all__ = ["Texts", "calibration_rows", "evaluation_windows", "is_local", "tokenize_rows"]
