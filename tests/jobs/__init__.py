import atexit
import gc

# Python's last collection goes through all that torch and TRL imported, which is a sixth of a short job.
atexit.register(gc.freeze)
