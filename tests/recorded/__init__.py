"""Findings, judged on recordings of real jobs in which a fault was planted.

`make accuracy` puts the same questions to fresh runs of those jobs, and `make recordings` records them anew.
"""
