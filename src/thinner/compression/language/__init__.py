"""`compress` for a language model in a runtime that reads packed weights.

The model is walked one residual branch at a time, so nothing ever holds a second copy of it in float.
"""
