"""The questions that the tests put to recordings, put to fresh runs of the same jobs."""

from tests.recorded.test_endings import *  # noqa: F403
from tests.recorded.test_functions import *  # noqa: F403
from tests.recorded.test_in_the_model import *  # noqa: F403
from tests.recorded.test_lost_time import *  # noqa: F403
from tests.recorded.test_on_device import *  # noqa: F403
from tests.recorded.test_stragglers import *  # noqa: F403
from tests.recorded.test_whole_jobs import *  # noqa: F403
