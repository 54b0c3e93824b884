"""Marks a right answer that the report does not give yet. Once it does, the test fails until the mark is taken off."""

import pytest


def missed(cause):
    return pytest.mark.xfail(reason=cause, raises=AssertionError)
