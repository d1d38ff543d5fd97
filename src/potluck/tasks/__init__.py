"""The built-in tasks, to use from Python or to subclass.

A task says what is learned. Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING, Any

from potluck.core.lazy_imports import LazyClasses, import_name

if TYPE_CHECKING:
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

_NAMES_BY_MODULE = {
    "tasks.base": ("Task",),  # programs for the first release may import it from here
    "tasks.classification": ("Classification",),
    "tasks.regression": ("Regression",),
    "tasks.segmentation.task": ("Segmentation",),
    "tasks.selfsupervised.task": ("SelfSupervised",),
    "tasks.statistics.cox": ("Cox",),
    "tasks.statistics.describe": ("Describe",),
    "tasks.statistics.glm": ("GLM",),
    "tasks.statistics.kaplan_meier": ("KaplanMeier",),
    "tasks.text.chat": ("Chat",),
    "tasks.text.chat_template": ("ChatMarkers",),
    "tasks.text.completion": ("Completion",),
    "tasks.text.extractive_qa": ("ExtractiveQA",),
    "tasks.text.judge": ("JudgeSettings",),
    "tasks.text.preference": ("Preference",),
    "tasks.text.seq2seq": ("Seq2Seq",),
    "tasks.text.settings": ("TrimSettings",),
    "tasks.vision.augmentation": ("Augmentation", "SupervisedAugmentation"),
}

TASKS: "LazyClasses[Task]" = LazyClasses(
    __name__,
    {
        "classification": "Classification",
        "regression": "Regression",
        "segmentation": "Segmentation",
        "self-supervised": "SelfSupervised",
        "chat": "Chat",
        "completion": "Completion",
        "seq2seq": "Seq2Seq",
        "extractive-qa": "ExtractiveQA",
        "preference": "Preference",
        "describe": "Describe",
        "glm": "GLM",
        "cox": "Cox",
        "kaplan-meier": "KaplanMeier",
    },
)
"""The built-in tasks, by the name that a recipe gives in `task.kind`."""


if not TYPE_CHECKING:  # a type checker that saw this function would accept any name

    def __getattr__(name: str) -> Any:
        return import_name(__name__, _NAMES_BY_MODULE, name)


def __dir__() -> list[str]:
    return __all__
