import pytest
from support.groups import write_groups


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from text.tiny import write_model

    return write_model("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, bert):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POTLUCK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_groups(tmp_path_factory.mktemp("groups"), bert)
