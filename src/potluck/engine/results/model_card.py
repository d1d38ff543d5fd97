"""`MODEL_CARD.md`: what an exported model predicts, what it learned from, and how well it did.

The text is made only from the model's folder and from the run's `summary.json` and `recipe.toml`.
The coordinator has removed from a downloaded run whatever the owners withhold. Since an export is
meant to be passed on, the text also leaves out other sites' own metrics, and the run's warnings.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError
from potluck.core.formats import read_stored
from potluck.core.validation import validate
from potluck.data.imaging.intensity import Intensity
from potluck.tasks.preparation.settings import PrepareSettings
from potluck.tasks.segmentation.cases import CaseFormat
from potluck.tasks.targets import agreed_target

MODEL_CARD_FILE = "MODEL_CARD.md"

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_])")
_NO_RUN = "Not known, because the model was exported without its run's results."


class ModelCardWriter:
    """Writes the model card of one model."""

    def __init__(self, model: Mapping[str, Any], run: Path | None) -> None:
        """`model` is the JSON in the model's folder, and `run` is its run's folder, if known."""
        self._model = model
        self._summary: dict[str, Any] = {}
        self._recipe: dict[str, Any] = {}
        if run and (run / "summary.json").exists():
            self._summary = read_stored(run / "summary.json", "sites", "metrics", "rounds_done")
            try:
                self._recipe = tomllib.loads((run / "recipe.toml").read_text(encoding="utf-8"))
            except (OSError, ValueError) as error:
                raise InputError(f"{run / 'recipe.toml'} is missing or damaged.") from error

    def write(self, folder: Path) -> None:
        sections = {
            "Outcome": self._outcome(),
            "Inputs": self._inputs(),
            "Cohort and sites": self._cohort() if self._summary else [_NO_RUN],
            "Training and dates": self._training(),
            "Results": self._results() if self._summary else [_NO_RUN],
            "Protections": self._protections() if self._summary else [_NO_RUN],
            "Limits": ["\n".join(f"- {line}" for line in self._limits())],
        }
        blocks = ["# Model card"]
        for heading, paragraphs in sections.items():
            blocks += [f"## {heading}", *paragraphs] if paragraphs else []
        (folder / MODEL_CARD_FILE).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")

    def _outcome(self) -> list[str]:
        lines = [f"The task is {_escaped(self._model['task']['kind'])}."]
        if (target := self._agreed.get("target", {})).get("positive") and not target.get("yes_no"):
            column, values = _escaped(target["column"]), _listed(target["positive"])
            lines.append(f"It predicts whether {column} is one of these, as class 1: {values}.")
        elif target:
            described = agreed_target(target).describe()
            lines += [f"It predicts {_escaped(text)}." for text in described.values()]
        elif self._segments:
            classes = CaseFormat.from_agreement(self._model["agreed"]).classes
            lines.append(f"It gives each pixel one of these: {_escaped(classes.describe())}.")
        return [" ".join(lines)]

    @property
    def _segments(self) -> bool:
        return bool(self._model["task"]["kind"] == "segmentation")

    @property
    def _agreed(self) -> Mapping[str, Any]:
        """What the sites agreed. It is empty for the user's own task, whose keys are unknown."""
        is_known = self._model["task"]["kind"] in ("classification", "regression")
        return self._model["agreed"] if is_known else {}

    def _inputs(self) -> list[str]:
        if self._segments:
            format = CaseFormat.from_agreement(self._model["agreed"])
            return [f"It takes {format.grid.describe()}. Values are {format.intensity.describe()}."]
        inputs = self._agreed.get("inputs", {})
        if inputs.get("kind") == "image":
            size = f"{inputs['height']} high and {inputs['width']} wide"
            channels = inputs["channels"] // inputs.get("slices", 1)
            text = f"Images, resized to {size}. Colour channels: {channels}."
            if "slices" in inputs:
                text += f" They are volumes, resized to {inputs['slices']} slices."
            if "intensity" in inputs:
                text += f" Their values are {Intensity.from_agreement(inputs).describe()}."
            return [text]
        if inputs.get("kind") != "table":
            settings = {k: v for k, v in self._model["task"].items() if k != "kind" and v}
            return [_table(["Setting of the task", "Value"], settings.items())] if settings else []
        rows = [(feature["name"], _describe_column(feature)) for feature in inputs["features"]]
        rows += [(name, f"Not used: {why}") for name, why in inputs["left_out"].items()]
        return [_table(["Column", "Values in the training rows"], rows)]

    def _cohort(self) -> list[str]:
        summary, paragraphs = self._summary, []
        counts = ("train_rows", "validation_rows", "test_rows", "dropped_rows")
        rows = [
            [name, *(f"{site.get(key, 0):,}" for key in counts), _describe_part(site)]
            for name, site in summary["sites"].items()
        ]
        if rows:
            header = ["Site", "Training rows", "Validation rows", "Test rows", "Dropped", "Part"]
            paragraphs.append(_table(header, rows))
        if withholders := summary.get("metrics_withheld_by"):
            paragraphs.append(f"These sites withhold their figures: {_listed(withholders)}.")
        if person := self._recipe["data"].get("group"):
            paragraphs.append(f"Rows with the same {_escaped(person)} were kept together.")
        if "prepare" in self._model:
            settings = validate(PrepareSettings, self._model["prepare"], "prepare")
            steps = [f"At {s}: {t}" for s, own in settings.sites.items() for t in own.describe()]
            steps += settings.describe()
            paragraphs += ["The rows were prepared first.", _bullets(steps)]
        return paragraphs

    def _training(self) -> list[str]:
        model, summary = self._model, self._summary
        whose = f"The own model of site {model['site']}" if "site" in model else "The global model"
        facts = {
            "Model": model["model"].get("name"),
            "Version": f"{whose}, after round {model['round']}",
            "Strategy": self._recipe.get("strategy", {}).get("name"),
            "Run": summary.get("run"),
            "State of the run": summary.get("status"),
            "Submitted on": summary.get("submitted"),
            "Results written on": summary.get("date", "Not recorded"),
            "Seed": summary.get("seed"),
            "Potluck": summary.get("versions", {}).get("potluck"),
        }
        return [_bullets(f"{name}: {fact}" for name, fact in facts.items() if fact is not None)]

    def _results(self) -> list[str]:
        summary, round = self._summary, self._model["round"]
        if "site" in self._model:
            own = summary["sites"].get(self._model["site"], {})
            return _metric_table(own, "On this site's own held-out rows:")
        if "metrics_withheld_by" in summary:
            return ["The sites' owners withhold the results."]
        if round != summary["rounds_done"]:
            best = summary.get("best") or {}
            if best.get("round") != round:
                return ["The run's results are those of another round."]
            return _metric_table(
                {"metrics": {best["metric"]: best["value"]}},
                "This round was chosen as the best on the validation rows, so its score there is "
                "too good. Score it on other rows with `potluck evaluate`.",
            )
        own = {"metrics": summary.get("global", {})} if summary.get("personal") else summary
        paragraphs = _metric_table(own, self._whose_rows())
        if unseen := summary.get("unseen"):
            where = f"At the sites that did not train ({_listed(unseen['sites'])}):"
            paragraphs += [] if summary.get("personal") else _metric_table(unseen, where)
        if folds := summary.get("folds"):
            paragraphs += _fold_table(folds)
        return paragraphs

    def _whose_rows(self) -> str:
        evaluated = self._summary.get("evaluated")
        if not evaluated:
            return f"On the {self._summary.get('split')} rows:"
        where = f" at {_listed(evaluated['sites'])}" if evaluated.get("sites") else ""
        missing = f", without {_listed(evaluated['missing'])}" if evaluated.get("missing") else ""
        return f"On {evaluated['rows']:,} {evaluated['split']} rows{where}{missing}:"

    def _protections(self) -> list[str]:
        aggregation = self._recipe.get("aggregation", {})
        lines = [
            "Real sites trained the model, each on its own machine."
            if "run" in self._summary
            else "The sites were simulated, so one party held all the rows.",
            "Sums were secure, so the coordinator saw no single site's update."
            if aggregation.get("secure")
            else "Sums were not secure, so the coordinator saw each site's update.",
        ]
        if aggregation.get("rule", "mean") != "mean":
            lines.append(f"Updates were combined by the robust rule {aggregation['rule']}.")
        if privacy := self._summary.get("privacy"):
            lines += [
                f"Differential privacy: ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g}.",
                f"What it protects: {privacy['protects']}",
                f"From whom: {privacy['against']}",
                *(f"Not covered. {line}" for line in privacy["not_covered"]),
            ]
            if "site" in self._model and privacy["unit"] == "site":
                lines.append(
                    "Not covered. This model: it is one site's own, and trained there without "
                    "noise. It can reveal something about that site's rows."
                )
        else:
            lines.append(
                "There was no differential privacy, so the model can reveal something about its "
                "training rows."
            )
        return [_bullets(lines)]

    def _limits(self) -> list[str]:
        summary = self._summary
        lines = [
            "The results hold for rows like those of these sites. Before you use the model "
            "elsewhere, score it there with `potluck evaluate`.",
            "An interval covers the chance in which people were held out. It does not cover the "
            "seed, or differences between sites.",
        ]
        if summary.get("trained_on_validation"):
            lines.append("The validation rows were trained on, so their scores are too good.")
        if "class_weights" in self._agreed.get("target", {}):
            lines.append("The classes were weighted, so a rare class's probability is too high.")
        if warnings := summary.get("warnings"):
            lines.append(f"The run gave warnings ({len(warnings)}). Its report lists them.")
        if "run" in summary:
            lines.append(
                "The model came from its sites' data. Ask their owners before you share it."
            )
        return lines


def _describe_column(feature: Mapping[str, Any]) -> str:
    if "categories" in feature:
        return f"Categories: {', '.join(feature['categories'])}"
    unit = f" ({feature['unit']})" if "unit" in feature else ""
    return f"Numbers{unit}, with centre {feature['mean']:.4g} and spread {feature['scale']:.4g}"


def _describe_part(site: Mapping[str, Any]) -> str:
    """Say whether a site trained, as far as its entry in the summary shows."""
    if site.get("unseen") or not site.get("train_rows") or site.get("rounds_trained") == 0:
        return "Did not train"
    return (
        f"Rounds trained: {site['rounds_trained']}"
        if "rounds_trained" in site
        else "Asked to train"
    )


def _metric_table(results: Mapping[str, Any], introduction: str) -> list[str]:
    """Return an introduction and a table of the metrics and intervals in a part of a summary."""
    rows = []
    for part in (results, results.get("diagnostics", {})):
        for name, value in part.get("metrics", {}).items():
            interval = part.get("intervals", {}).get(name)
            shown = f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "Not computed"
            rows.append([name, f"{value:.4g}", shown])
    if not rows:
        return ["The run has no scores of this model on held-out rows."]
    paragraphs = [introduction, _table(["Metric", "Value", "95% interval"], rows)]
    if (threshold := results.get("diagnostics", {}).get("threshold")) is not None:
        paragraphs.append(f"Sensitivity, specificity, ppv and npv use the threshold {threshold:g}.")
    return paragraphs


def _fold_table(folds: Mapping[str, Any]) -> list[str]:
    """Return an introduction and a table of a cross-validation's scores."""
    part = "site" if folds["kind"] == "sites" else "fold"
    rows = [
        [name, f"{mean:.4g}", f"{folds['sd'][name]:.4g}" if name in folds["sd"] else "Not computed"]
        for name, mean in folds["metrics"].items()
    ]
    return [
        f"The same recipe was trained {folds['count']} more times, with each {part} left out in "
        "turn. On the rows that were left out:",
        _table(["Metric", "Mean, weighted by rows", f"Standard deviation between {part}s"], rows),
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escaped(line)}" for line in lines)


def _listed(names: Iterable[str]) -> str:
    return _escaped(", ".join(names))


def _escaped(value: object) -> str:
    """Return a value as one line of Markdown that shows it literally."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(str(value).split()))
