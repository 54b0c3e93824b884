"""Times each class of module, forward and backward, in an occasional step. Nothing is stored on the model."""
