"""Evaluates a policy on the same episodes, whatever the number of slots, clients or crashes."""

from stepwire.evaluation._evaluate import evaluate
from stepwire.evaluation._openpi import OpenPI
from stepwire.evaluation._policies import Rows
from stepwire.evaluation._result import Comparison, Result, compare

__all__ = ["Comparison", "OpenPI", "Result", "Rows", "compare", "evaluate"]
