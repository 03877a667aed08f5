"""The run folder: its manifest, its calibration and its results."""
