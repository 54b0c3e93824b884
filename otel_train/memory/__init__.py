"""Finds what holds a device's memory, and works out what would fit. It loads only once torch has."""
