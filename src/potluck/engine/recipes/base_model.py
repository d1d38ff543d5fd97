"""A recipe's Hugging Face model, before it is built: pin its files, and estimate its memory."""

from potluck.core.setup import Agreement
from potluck.engine.recipes.recipe import Recipe
from potluck.models.huggingface import memory
from potluck.models.huggingface.pretrained import PretrainedLoader, TaskHead
from potluck.models.settings import BASE_PIN_KEY, is_base_model
from potluck.tasks.selfsupervised.task import SelfSupervised
from potluck.tasks.supervised import SupervisedTask
from potluck.tasks.text.extractive_qa import ExtractiveQA
from potluck.tasks.text.seq2seq import Seq2Seq
from potluck.tasks.text.settings import CausalLMTask
from potluck.tasks.vision.backbones import agree_on_backbone
from potluck.training.devices import find_device


def pretrained_loader(recipe: Recipe, agreed: Agreement | None = None) -> PretrainedLoader | None:
    """Return a loader of the recipe's Hugging Face model, or None if its task reads no text.

    With groups, the model has the head of the first group's task.
    """
    task = recipe.tasks[0]
    head: TaskHead
    if isinstance(task, CausalLMTask):
        head = "CausalLM"
    elif isinstance(task, Seq2Seq):
        head = "Seq2SeqLM"
    elif isinstance(task, ExtractiveQA):
        head = "QuestionAnswering"
    elif isinstance(task, SupervisedTask) and task.text:
        head = "SequenceClassification"
    else:
        return None
    return PretrainedLoader(recipe.model.pinned(agreed or {}), recipe.data.root, head)


def add_base_model(recipe: Recipe, agreed: Agreement) -> Agreement:
    """Return the sites' agreement with what follows from the recipe's Hugging Face model, if any.

    A model of images sets how the images are prepared. A frozen model is identified by its commit
    and digest. Its weights never travel, so nothing else would show that a site has others.
    """
    task, model = recipe.task, recipe.model
    if _has_backbone(recipe, agreed):
        assert isinstance(task, SupervisedTask | SelfSupervised)
        return agree_on_backbone(agreed, model, recipe.data.root, task.image_size)
    if model.lora and (loader := pretrained_loader(recipe)):
        return agreed | {BASE_PIN_KEY: loader.pin().model_dump()}
    return agreed


def _has_backbone(recipe: Recipe, agreed: Agreement) -> bool:
    """Return whether a built-in objective would run a pretrained model on images.

    A task with an objective of the user's own decides for itself what `model.name` means.
    """
    name = recipe.model.name
    return (
        type(recipe.task).objective in (SupervisedTask.objective, SelfSupervised.objective)
        and agreed.get("inputs", {}).get("kind") == "image"
        and is_base_model(name)
        # Any other name is more likely a misspelt built-in one, which gets a suggestion later.
        and ("/" in name or (recipe.data.root / name).is_dir())
    )


def check_base_fits(recipe: Recipe, agreed: Agreement | None) -> None:
    """Refuse a model that is too large to train on this machine's device, before it is fetched."""
    if not recipe.groups and (loader := pretrained_loader(recipe, agreed)):
        memory.check_outline_fits(loader.outline(), loader.settings, find_device(recipe.device))
