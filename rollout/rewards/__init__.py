"""Built-in rewards, and ways to run your own. A reward is `reward(task, completion)`, sync or async."""

from rollout.rewards.adapters import from_trl, from_verl
from rollout.rewards.builtin.matching import exact, regex
from rollout.rewards.builtin.numbers import last_number
from rollout.rewards.builtin.symbolic import math
from rollout.rewards.groups import per_group
from rollout.rewards.isolation import isolated

__all__ = ["exact", "from_trl", "from_verl", "isolated", "last_number", "math", "per_group", "regex"]
