"""Clocks, names and peaks of accelerators. No device is named outside this package."""
