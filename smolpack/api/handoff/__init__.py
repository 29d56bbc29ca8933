"""Moves a machine to another host, or from one, over SSH."""

from smolpack.api.handoff.planning import HandedOff as HandedOff
from smolpack.api.handoff.planning import handoff as handoff
