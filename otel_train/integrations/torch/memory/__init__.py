"""Tells `otel_train.memory` what the training is doing, and records the accounts that it draws up."""
