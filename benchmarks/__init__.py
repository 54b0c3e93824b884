"""`make bench`: what tracing costs, as ratios within one run."""
