"""On the path of a child process, this gives it interpreted cards."""

import os

from tests.support.cuda import interpreted_card

interpreted_card.plug_in(setattr, *map(int, os.environ[interpreted_card.VARIABLE].split(",")))
