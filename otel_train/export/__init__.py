"""Takes finished traces off the training thread, to the local record and to OTLP."""
