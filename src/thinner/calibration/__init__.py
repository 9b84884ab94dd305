"""Calibration: learning from a sample of data how much each part of a model matters, and scoring models."""
