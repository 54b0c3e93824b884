"""The user's part of a verl job: a reward function and a tool, both slow if DELAYS is set."""

import os

from verl.tools.function_tool import function_tool

from tests.jobs import sleep

IS_SLOW = "DELAYS" in os.environ


def grade(solution_str, **_):
    sleep(2.5 * IS_SLOW)
    return float(len(solution_str) % 2)


@function_tool
def look_up(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    sleep(4 * IS_SLOW)
    return "found"
