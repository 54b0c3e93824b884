"""The record of a run: what the writer and the readers must agree on."""
