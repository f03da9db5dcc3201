from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap64

from jetray.protocol.subjects import matches
from jetray.stream.state import subject_table
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.subject_table import SubjectTable, first_from, last_upto, unpacked

# Some sort below the dot, and some are prefixes of others.
TOKENS = [b"a", b"a-", b"a$", b"ab", b"a/", b"b"]
subjects = st.lists(st.sampled_from(TOKENS), min_size=1, max_size=4).map(b".".join)
filters = st.builds(
    lambda tokens, tail: b".".join(tokens + tail) or b">",
    st.lists(st.sampled_from([*TOKENS, b"*", b"*", b"*"]), max_size=3),
    st.sampled_from([[], [b">"]]),
)


def scanned(table, text, effort=4):
    slices = table.scan(SubjectFilter(text), effort)
    return [(subject, list(unpacked(seqs))) for found, _ in slices for subject, seqs in found]


@given(filters, subjects)
def test_a_filter_matches_what_the_protocol_says(text, subject):
    assert SubjectFilter(text).matches(subject) == matches(text, subject)


@given(filters, subjects, st.lists(subjects, max_size=200))
def test_a_jump_never_passes_a_match(text, subject, others):
    bound = SubjectFilter(text).after(subject)
    assert bound is None or bound > subject
    skipped = [other for other in others if other > subject and (bound is None or other < bound)]
    assert not any(matches(text, other) for other in skipped)


@pytest.mark.parametrize("seed", range(12))
def test_the_table_behaves_as_a_dict_of_lists(seed, monkeypatch):
    monkeypatch.setattr(subject_table, "SUBJECT_CHUNK", 4)
    monkeypatch.setattr(subject_table, "PACKED_SEQS", 3)
    monkeypatch.setattr(subject_table, "_PROBE_SUBJECTS", 1)
    random, table, model = Random(seed), SubjectTable(), {}

    def name(tokens):
        return b".".join(random.choices(tokens, k=random.randint(1, 3)))

    pool, seq = [name(TOKENS) for _ in range(random.choice([3, 80]))], 2**40
    for _ in range(150):
        if random.random() < 0.55:
            written = random.choices(pool, k=random.randint(1, 12))
            table.add(written, range(seq, seq + len(written)))
            model.update(enumerate(written, seq))
            seq += len(written)
        else:
            gone = random.sample(list(model), min(len(model), random.randint(1, 16)))
            if random.random() < 0.5:
                table.remove([model[each] for each in gone], gone)
            else:
                table.subtract(BitMap64(gone))
            model = {each: model[each] for each in model if each not in gone}
        held = {
            subject: [each for each in model if model[each] == subject]
            for subject in sorted(set(model.values()))
        }
        text, probe = name([*TOKENS, b"*", b"*"]) + random.choice([b"", b".>"]), random.choice(pool)
        assert len(table) == len(held)
        assert scanned(table, b">") == list(held.items())
        assert scanned(table, text) == [pair for pair in held.items() if matches(text, pair[0])]
        seqs, bound = held.get(probe, []), seq - random.randint(0, 30)
        assert (table.count(probe), table.last(probe)) == (len(seqs), max(seqs, default=0))
        assert last_upto(table.get(probe), bound) == max((s for s in seqs if s <= bound), default=0)
        assert first_from(table.get(probe), bound) == min(
            (s for s in seqs if s >= bound), default=0
        )


@pytest.mark.interpreted
@pytest.mark.parametrize("text", [b"orders.made.77", b"orders.*.77", b"*.*.77", b"orders.77.*"])
def test_a_narrow_filter_looks_at_few_of_many_subjects(text, monkeypatch):
    table, looks = SubjectTable(), []
    kinds = (b"made", b"paid", b"sent")
    names = [b"orders.%s.%d" % (kind, n) for n in range(10_000) for kind in kinds]
    table.add(names, range(1, len(names) + 1))
    plain = SubjectFilter.matches
    monkeypatch.setattr(SubjectFilter, "matches", lambda *args: looks.append(1) or plain(*args))
    found = [subject for subject, _ in scanned(table, text, effort=1024)]
    assert found == [name for name in names if matches(text, name)]
    assert len(looks) < 150
