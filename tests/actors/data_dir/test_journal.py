import shutil

import pytest

from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.data_dir.journal import CatalogJournal, StartedReplicas
from jetray.meta.catalog.catalog import founding_update

RECORDS = [founding_update(["a"]), StartedReplicas({"meta": 1}), StartedReplicas({"S1-0": 2})]


@pytest.fixture
def written(tmp_path):
    journal = CatalogJournal(tmp_path)
    journal.rewrite(RECORDS[:2])
    journal.append(RECORDS[2:])
    return tmp_path


@pytest.mark.parametrize("name", ["catalog.a", "catalog.b"])
def test_no_flipped_bit_or_cut_in_one_copy_loses_anything(written, name):
    whole = (written / name).read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]:
            (written / name).write_bytes(damaged)
            assert CatalogJournal(written).read() == RECORDS


def test_a_record_torn_in_both_copies_is_dropped_and_nothing_is_written_after_it(written):
    for path in written.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    journal = CatalogJournal(written)
    assert journal.read() == RECORDS[:2]
    assert journal.needs_rewrite


def test_a_rewrite_that_reached_one_copy_wins_over_the_longer_old_one(written):
    old, journal = (written / "catalog.b").read_bytes(), CatalogJournal(written)
    journal.read()
    journal.rewrite(RECORDS[:1])
    (written / "catalog.b").write_bytes(old)
    assert CatalogJournal(written).read() == RECORDS[:1]


@pytest.mark.parametrize("name", ["node.json", "node.copy.json"])
def test_no_flipped_bit_or_cut_in_one_copy_changes_a_nodes_identity(tmp_path, name):
    identity.save(tmp_path, identity.NodeIdentity(identity.FORMAT, "0a1b2c3d", "c", 13, True))
    whole = (tmp_path / name).read_bytes()
    for at, byte in enumerate(whole):
        flips = [whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :] for bit in (1, 2, 128)]
        for damaged in whole[:at], *flips:
            (tmp_path / name).write_bytes(damaged)
            own = identity.read(tmp_path)
            assert (own.id, own.cluster, own.incarnation, own.joined) == ("0a1b2c3d", "c", 13, True)


def test_founding_happens_once_and_an_emptied_node_is_not_a_founder(tmp_path):
    cluster = bootstrap.load_or_create_cluster(tmp_path, 3)
    assert cluster.founders == tuple(identity.read(tmp_path / f"n{n}").id for n in (1, 2, 3))
    shutil.rmtree(tmp_path / "n2")
    assert bootstrap.load_or_create_cluster(tmp_path, 4) == cluster
    assert identity.read(tmp_path / "n2").id not in cluster.founders


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("n1/node.json", b'{"format": 3}', "has format 3"),
        ("n1/node.json", b"\xff{", "is damaged"),
        ("n1/node.json", b'{"format": 1, "id": "x", "cluster": "y"}', "another cluster"),
        ("n1/node.json", None, "has replicas but no node.json"),
        ("cluster.json", None, "has nodes but no cluster.json"),
    ],
)
def test_a_directory_that_cannot_be_trusted_is_refused(tmp_path, file, content, words):
    bootstrap.load_or_create_cluster(tmp_path, 1)
    (tmp_path / "n1/replicas/meta.1").mkdir(parents=True)
    (tmp_path / "n1/node.copy.json").unlink()
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(DataDirError, match=words):
        bootstrap.load_or_create_cluster(tmp_path, 1)
