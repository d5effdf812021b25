"""On the path of a child process, this gives it interpreted cards, and can hide modules from it."""

import os
import sys

sys.modules |= dict.fromkeys(os.environ.get("NYBBLE_TEST_ABSENT", "").split())

from nybble.runner import trials  # noqa: E402
from tests.support.cuda import interpreted_card  # noqa: E402

interpreted_card.plug_in(setattr, *map(int, os.environ[interpreted_card.VARIABLE].split(",")))
trials.is_repeatable = lambda run: True  # The interpreter runs one program at a time, so repeats only cost time.
