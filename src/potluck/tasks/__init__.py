"""What can be learned: one file for each kind of task."""

from potluck.tasks.classification import Classification
from potluck.tasks.contract import Task
from potluck.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {"classification": Classification, "regression": Regression}
