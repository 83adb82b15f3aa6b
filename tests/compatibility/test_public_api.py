from tests.compatibility.public_api import PINNED, public_api


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(public_api())) == []


def test_nothing_is_exported_by_accident():
    assert sorted(set(public_api()) - set(PINNED.read_text().splitlines())) == []
