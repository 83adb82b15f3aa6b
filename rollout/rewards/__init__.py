"""Built-in rewards, and ways to run your own. A reward is `reward(task, completion)`, sync or async."""

from rollout.rewards.adapters import from_trl, from_verl
from rollout.rewards.groups import per_group
from rollout.rewards.isolation import isolated
from rollout.rewards.matching import exact, regex
from rollout.rewards.numbers import last_number
from rollout.rewards.symbolic import math

__all__ = ["exact", "from_trl", "from_verl", "isolated", "last_number", "math", "per_group", "regex"]
