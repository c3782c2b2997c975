"""Forecast the loss of an untried schedule from a few tried ones. Nothing here imports torch."""
