"""Post-training quantization for LLMs at cluster scale.

The command line and its config keys are the public interface; the modules are internal.
"""

__version__ = "0.1.0"
