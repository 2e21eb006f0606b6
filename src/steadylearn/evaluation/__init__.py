"""Continual evaluation: recording prediction counts and deriving metrics from them."""
