from random import Random

import pytest

from jetray.consumer.state.value_index import ValueIndex


class Subjects(dict):
    subject_of = dict.__getitem__


@pytest.mark.interpreted
def test_it_equals_a_dict_even_for_ids_that_share_their_bucket_and_tag():
    random, subjects, model = Random(1), Subjects(), {}
    index = ValueIndex(subjects)
    # Bytes of 0 and 1 make tags that also occur across slots, and within sequences.
    ids = [b" \0" + bytes(random.choices([0, 1], k=7)) + bytes(7) for _ in range(100)]
    for seq in range(1, 5000):
        value_id = random.choice(ids)
        if random.random() < 0.3:
            assert index.pop(value_id) == model.pop(value_id, 0)
        else:
            subjects[seq] = value_id + random.choice([b"", b"later"])
            assert index.put(value_id, seq) == model.get(value_id, 0)
            model[value_id] = seq
        probe = random.choice(ids)
        assert (index.get(probe), index.count) == (model.get(probe, 0), len(model))
