"""The quantization job, the export folders and cards that it writes, and checks of those."""
