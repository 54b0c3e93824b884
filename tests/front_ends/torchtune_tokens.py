"""Prints the tokens that have a loss, and all the tokens, in an epoch of the data that `torchtune.yaml` names."""

import json

from omegaconf import OmegaConf
from torchtune import config

options = OmegaConf.load("torchtune.yaml")
samples = list(config.instantiate(options.dataset, config.instantiate(options.tokenizer)))
labels = sum(1 for sample in samples for label in sample["labels"][1:] if label != -100)
print(json.dumps([labels, sum(len(sample["tokens"]) for sample in samples)]))
