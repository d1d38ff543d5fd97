"""The README's and the tutorials' commands and Python really run, in order, on made-up files."""

import csv
import glob
import io
import json
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from docs.pages import blocks, words
from PIL import Image
from support import blobs
from support.clinics import patients, write_csv
from support.deployment import wait_until

import potluck


class Reader:
    """Types a page's `potluck` commands. One that "keeps running" gets a process of its own."""

    def __init__(self, cli, monkeypatch):
        self._cli, self._monkeypatch = cli, monkeypatch
        self.processes = []
        self.placeholders = {}
        self.printed = {}

    def follow(self, page):
        for block in blocks(page):
            if block.language == "python":
                block.execute()
            elif block.language == "toml" and not Path("recipe.toml").exists():
                Path("recipe.toml").write_text(block.text)
            for line in block.lines():
                if line.startswith("potluck "):
                    self._type(line)

    def _type(self, line):
        arguments = [
            match
            for word in words(line)[1:]
            for match in sorted(glob.glob(word)) or [self.placeholders.get(word, word)]  # noqa: PTH207
        ]
        source, target = _redirection(arguments, "<"), _redirection(arguments, ">")
        typed = source.read_text() if source else "Hello\n"
        if line.endswith("# keeps running"):
            self._start(arguments, typed)
            return
        self._monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        finished = self._cli(*arguments)
        assert finished.status == 0, f"{line}\n{finished.err}"
        self.printed[arguments[0]] = finished.out
        if target:
            target.write_text(finished.out)
        if arguments[0] == "submit":
            self.placeholders["RUN"] = finished.out.strip()

    def _start(self, arguments, typed):
        log = Path(f"terminal-{len(self.processes)}.log")
        with log.open("w") as file:
            command = [sys.executable, "-m", "potluck", *arguments]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file)
        self.processes.append(process)
        process.stdin.write(typed.encode())
        process.stdin.close()
        ready = "Serving|is connected"
        wait_until(lambda: process.poll() is not None or re.search(ready, log.read_text()), 0.05)
        assert process.poll() is None, log.read_text()


def _redirection(arguments, sign):
    if sign not in arguments:
        return None
    at = arguments.index(sign)
    path = Path(arguments[at + 1])
    del arguments[at : at + 2]
    return path


@pytest.fixture
def reader(cli, monkeypatch, tmp_path):
    for name in ("HOME", "STORE", "CACHE"):
        monkeypatch.setenv(f"POTLUCK_{name}", str(tmp_path / ".potluck" / name.lower()))
    yield (reader := Reader(cli, monkeypatch))
    for process in reader.processes:
        process.kill()
        process.wait()


def diagnosed(site):
    return [{"diagnosis": row.pop("ill"), **row} for row in patients(site)]


@pytest.fixture
def _clinics(tmp_path):
    for site in ("north", "south", "west"):
        write_csv(tmp_path / f"{site}.csv", diagnosed(site))
    (tmp_path / "new-patients.csv").write_text("age,dose,smoker\n70,0.5,yes\n20,3.5,no\n")


def predictions(text):
    return [row["prediction"] for row in csv.DictReader(io.StringIO(text))]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


@pytest.mark.usefixtures("_clinics")
def test_the_readme(reader):
    book, rows = openpyxl.Workbook(), diagnosed("south")
    for row in [rows[0], *(row.values() for row in rows)]:
        book.active.append(list(row))
    book.save("south.xlsx")
    reader.follow("README.md")
    assert predictions(reader.printed["predict"]) == ["yes", "no"]


def test_tables(reader):
    rng = np.random.default_rng(0)
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        rows = rng.integers(5, size=(30, 14))
        rows[:, 0] = 40 + 20 * (rows[:, -1] > 0) + rows[:, 0]  # the old are ill
        np.savetxt(f"processed.{hospital}.data", rows, "%d", ",")
    Path("new.csv").write_text("63" + ",2" * 12 + "\n41" + ",2" * 12 + "\n")
    reader.follow("docs/tutorials/tables.md")
    assert summary("runs/recipe")["rounds_done"] == 60
    assert predictions(Path("predictions.csv").read_text()) == ["1", "0"]
    assert potluck.predict("heart-model", "new.csv")["prediction"].to_pylist() == [1, 0]


def test_language_models(reader):
    from text.tiny import write_model

    page = "docs/tutorials/language-models.md"
    shown = blocks(page, "toml")[0].text
    write_model("llama", re.search(r'name = "(.+)"', shown)[1])  # a folder goes before a Hub id
    Path("questions.csv").write_text(sample := blocks(page, "csv")[0].text)
    for site in ("north", "south"):
        more = [f"Where is {site} {n}?,It is on floor {n} of the {site} wing.\n" for n in range(5)]
        Path(f"{site}.csv").write_text(sample + "".join(more))
    reader.follow(page)
    written = tomllib.loads(Path("recipe.toml").read_text())
    assert {table: written[table] for table in ("task", "model")} == tomllib.loads(shown)
    assert summary("runs/recipe")["metrics"]["loss"] < summary("runs/trial")["metrics"]["loss"]
    assert len(predictions(Path("answers.csv").read_text("utf-8"))) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("_clinics")
def test_a_real_federation(reader):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        reader.placeholders["8443"] = str(probe.getsockname()[1])
    reader.follow("docs/tutorials/federation.md")
    assert summary("runs/patients")["sites"].keys() == {"north", "south"}
    assert predictions(reader.printed["predict"]) == ["yes", "no"]


@pytest.mark.slow
def test_a_study(reader):
    rng, page = np.random.default_rng(0), "docs/tutorials/study.md"
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        rows = rng.integers(1, 5, size=(80, 14))
        rows[:, 0], rows[:, 7] = rng.integers(40, 70, 80), rng.integers(100, 180, 80)
        rows[:, [1, 8, 13]] = rng.integers(2, size=(80, 3))
        np.savetxt(f"processed.{hospital}.data", rows, "%d", ",")
    for block in blocks(page, "toml"):
        Path(block.text.split()[1]).write_text(block.text)  # its first line is "# NAME"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        reader.placeholders["8443"] = str(probe.getsockname()[1])
    reader.follow(page)
    assert summary("runs/feasibility")["analysis"]["by_site"]["hungary"]["rows"] == 80
    assert list(summary("runs/primary")["analysis"]["heterogeneity"])[:2] == ["age", "sex"]
    assert "site[hungary]" in Path("runs/by-site/tables/coefficients.csv").read_text()


@pytest.mark.slow
def test_imaging(reader):
    page = "docs/tutorials/imaging.md"
    for child, folder in enumerate(["north"] * 3 + ["south"] * 3 + ["new"], 1):
        images, masks = blobs.folders(Path(folder))
        for eye in "LR":
            pixels, mask = blobs.case((24, 24), [child, ord(eye)], classes=1)
            Image.fromarray(pixels).convert("RGB").save(images / f"Image_{child:02}{eye}.jpg")
            Image.fromarray(mask > 0).save(masks / f"Image_{child:02}{eye}_1stHO.png")
    shown = blocks(page, "toml")[0].text
    Path("recipe.toml").write_text("rounds = 2\n" + shown.replace("= 128", "= 24"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        reader.placeholders["8443"] = str(probe.getsockname()[1])
    reader.follow(page)
    evaluated = summary("runs/retina")["evaluated"]
    assert (evaluated["rows"], evaluated["people"]) == (4, 2)
    cases = list(csv.DictReader(io.StringIO(reader.printed["predict"])))
    assert [case["file"] for case in cases] == ["Image_07L.png", "Image_07R.png"]
    assert all(float(case["dice"]) > 0.7 for case in cases)
    held_elsewhere = [*Path(".potluck", "store").rglob("*"), *Path("runs").rglob("*")]
    assert not any(b"Image_0" in path.read_bytes() for path in held_elsewhere if path.is_file())
