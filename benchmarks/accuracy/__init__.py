"""`make accuracy`: checks that need real time, written as pytest tests. A miss lowers the score and fails nothing."""
