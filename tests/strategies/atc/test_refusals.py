"""Settings that cannot work are refused before any training."""

import pytest
from support.atc import settings

import potluck

REFUSED = {
    "clusters is 6, but a round has only 5 sites": settings(assign={"clusters": 6}),
    "clusters is 4, but a round has only 3": settings(assign={"clusters": 4}, sites_per_round=3),
    "is 5, and a round has 5 sites, so none is left as a negative": settings(
        contrast={"neighbours": {"colours": 5}}
    ),
    "is 6, but a round has only 5": settings(contrast={"neighbours": 6, "loss": False}),
    "1 leaves no positive": settings(contrast={"neighbours": 1}),
    "no site or group 'eats' trains. Did you mean 'east'": settings(
        contrast={"neighbours": {"eats": 2}}
    ),
    "leaves none for the sites' own tasks": settings(assign={"rounds": 4}),
    "Name a file as strategy.contrast.public": settings(contrast={"public": None}),
    "public holds no text": settings(contrast={"public": [" "]}),
    "strategy.contrast.public: .*nowhere.txt": settings(contrast={"public": "nowhere.txt"}),
    "strategy.contrast.public: .*no column 'text'": settings(contrast={"public": "squad.jsonl"}),
    "strategy.assign.tasks is 'mlm'": settings(assign={"tasks": "mlm"}),
    "outsiders has no use": settings(assign=False, contrast=False, outsiders=0.5),
    'set strategy.name = "atc"': settings("atc-mixing"),
    "gives other sites' rows away": settings("atc-mixing", contrast={"public": None})
    | {"hub": {"peers": True}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_settings_that_cannot_work_are_refused(recipe, tmp_path, message):
    with pytest.raises(potluck.InputError, match=message):
        potluck.run(recipe, out=tmp_path / "run", **REFUSED[message])
    assert not (tmp_path / "run").exists()


def test_tables_can_have_neighbours_and_nothing_that_needs_text(clinics):
    with pytest.raises(potluck.InputError, match=r"need text tasks under \[groups"):
        potluck.run(clinics, strategy={"name": "atc", "assign": True})
    with pytest.raises(potluck.InputError, match="decoder_warmup is for a seq2seq group"):
        potluck.run(clinics, strategy={"name": "atc", "contrast": {"decoder_warmup": 1}})
    assert potluck.run(clinics, strategy="atc").metrics["accuracy"] > 0.7
