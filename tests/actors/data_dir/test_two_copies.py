"""A node's catalog and identity, with one copy or both torn, missing, stale or corrupt."""

from itertools import permutations, product

import pytest

from jetray.actors.data_dir import identity, journal
from jetray.actors.data_dir.identity import DataDirError, NodeIdentity
from jetray.actors.data_dir.journal import CatalogJournal, StartedReplicas
from tests.store.disk.test_two_copy_file import HARMS

CATALOG = ["catalog.a", "catalog.b"]
IDENTITY = ["node.json", "node.copy.json"]
OLD, NEW = [StartedReplicas({"S1-0": 1})], [StartedReplicas({"S2-0": 2})]


def spoil(path, harm, old):
    data = HARMS[harm](old, path.read_bytes())
    path.unlink()
    if data is not None:
        path.write_bytes(data)


def node(incarnation):
    return NodeIdentity(identity.FORMAT, "0a1b2c3d", "c", incarnation, True)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("name", "other"), list(permutations(CATALOG)))
def test_a_bad_copy_of_the_catalog_loses_nothing_and_is_replaced_first(
    tmp_path, monkeypatch, harm, name, other
):
    first = CatalogJournal(tmp_path)
    first.rewrite(OLD)
    old = (tmp_path / name).read_bytes()
    first.rewrite(NEW)
    spoil(tmp_path / name, harm, old)
    second, written, save_file = CatalogJournal(tmp_path), [], journal.save_file
    assert second.read() == NEW and second.needs_rewrite
    monkeypatch.setattr(
        journal, "save_file", lambda path, data: written.append(save_file(path, data) or path)
    )
    second.rewrite(NEW)
    assert written == [tmp_path / name, tmp_path / other]
    (tmp_path / other).unlink()
    assert CatalogJournal(tmp_path).read() == NEW


@pytest.mark.parametrize("name", CATALOG)
def test_an_append_that_fails_in_either_copy_is_followed_by_a_rewrite(tmp_path, name):
    written = CatalogJournal(tmp_path)
    written.rewrite(OLD)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError):
        written.append(NEW)
    assert written.needs_rewrite
    assert CatalogJournal(tmp_path).read() in (OLD, OLD + NEW)
    written.rewrite(OLD + NEW)
    assert (tmp_path / CATALOG[0]).read_bytes() == (tmp_path / CATALOG[1]).read_bytes()


@pytest.mark.parametrize("name", CATALOG)
def test_a_copy_of_the_catalog_that_can_never_be_written_does_not_hold_back_the_other(
    tmp_path, name
):
    CatalogJournal(tmp_path).rewrite(OLD)
    (tmp_path / f"{name}.new").mkdir()  # where that copy is staged
    records = list(OLD)
    for peer in range(2, 5):  # the first write of each start, and a retry
        started = CatalogJournal(tmp_path)
        assert started.read() == records
        for group in "S2-0", "S3-0":
            records.append(StartedReplicas({group: peer}))
            with pytest.raises(IsADirectoryError):
                started.rewrite(records)
            assert started.needs_rewrite
            assert CatalogJournal(tmp_path).read() == records


@pytest.mark.parametrize("name", CATALOG)
def test_a_newer_format_in_one_copy_of_the_catalog_is_refused(tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "FORMAT", 2)
        CatalogJournal(tmp_path).rewrite(NEW)
    newer = (tmp_path / name).read_bytes()
    CatalogJournal(tmp_path).rewrite(OLD)
    (tmp_path / name).write_bytes(newer)
    with pytest.raises(DataDirError, match="has format 2"):
        CatalogJournal(tmp_path).read()


@pytest.mark.parametrize("harms", list(product(["empty", "missing", "corrupt"], repeat=2)))
def test_a_catalog_with_no_intact_copy_is_empty(tmp_path, harms):
    CatalogJournal(tmp_path).rewrite(NEW)
    for name, harm in zip(CATALOG, harms, strict=True):
        spoil(tmp_path / name, harm, b"")
    assert CatalogJournal(tmp_path).read() == []


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("name", "other"), list(permutations(IDENTITY)))
def test_a_bad_copy_of_the_identity_loses_nothing_and_is_repaired(tmp_path, harm, name, other):
    identity.save(tmp_path, node(1))
    old = (tmp_path / name).read_bytes()
    identity.save(tmp_path, node(2))
    spoil(tmp_path / name, harm, old)
    own = identity.load_or_create(tmp_path, "c")
    assert (own.id, own.incarnation) == ("0a1b2c3d", 2)
    identity.save(tmp_path, own)
    (tmp_path / other).unlink()
    assert identity.read(tmp_path) == own


@pytest.mark.parametrize("harms", list(permutations(["cut short", "missing", "corrupt"], 2)))
def test_an_identity_with_no_intact_copy_is_refused_and_never_made_anew(tmp_path, harms):
    identity.save(tmp_path, node(1))
    for name, harm in zip(IDENTITY, harms, strict=True):
        spoil(tmp_path / name, harm, b"")
    with pytest.raises(DataDirError, match="is damaged"):
        identity.load_or_create(tmp_path, "c")
