"""Reads a record, breaks its steps down and says what is wrong."""
