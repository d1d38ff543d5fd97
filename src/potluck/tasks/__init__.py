"""The built-in tasks, to use from Python or to subclass.

A task says what is learned. Only the names in `__all__` are public.
"""

from potluck.tasks.base import Task
from potluck.tasks.classification import Classification
from potluck.tasks.regression import Regression
from potluck.tasks.segmentation.task import Segmentation
from potluck.tasks.selfsupervised.task import SelfSupervised
from potluck.tasks.statistics.cox import Cox
from potluck.tasks.statistics.describe import Describe
from potluck.tasks.statistics.glm import GLM
from potluck.tasks.statistics.kaplan_meier import KaplanMeier
from potluck.tasks.text.chat import Chat
from potluck.tasks.text.chat_template import ChatMarkers
from potluck.tasks.text.completion import Completion
from potluck.tasks.text.extractive_qa import ExtractiveQA
from potluck.tasks.text.judge import JudgeSettings
from potluck.tasks.text.preference import Preference
from potluck.tasks.text.seq2seq import Seq2Seq
from potluck.tasks.text.settings import TrimSettings
from potluck.tasks.vision.augmentation import Augmentation, SupervisedAugmentation

__all__ = [
    "GLM",
    "Augmentation",
    "Chat",
    "ChatMarkers",
    "Classification",
    "Completion",
    "Cox",
    "Describe",
    "ExtractiveQA",
    "JudgeSettings",
    "KaplanMeier",
    "Preference",
    "Regression",
    "Segmentation",
    "SelfSupervised",
    "Seq2Seq",
    "SupervisedAugmentation",
    "TrimSettings",
]

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "segmentation": Segmentation,
    "self-supervised": SelfSupervised,
    "chat": Chat,
    "completion": Completion,
    "seq2seq": Seq2Seq,
    "extractive-qa": ExtractiveQA,
    "preference": Preference,
    "describe": Describe,
    "glm": GLM,
    "cox": Cox,
    "kaplan-meier": KaplanMeier,
}
"""The built-in tasks, by the name that a recipe gives in `task.kind`."""
