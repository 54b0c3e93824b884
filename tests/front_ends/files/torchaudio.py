"""Stands in for torchaudio, which LLaMA-Factory imports even where it has only text to train on."""
