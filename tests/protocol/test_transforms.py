"""Subject transforms and mappings."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol.mappings import Mappings, SubjectMapping
from jetray.protocol.subjects import is_valid_literal, matches
from jetray.protocol.transforms import Transform, TransformError

FUNCTIONS = [
    "$2.$1",
    "{{wildcard(2)}}.{{ Wildcard( 1 ) }}",
    "{{partition(10,1,2)}}.{{Partition(1000003, 2)}}",
    "{{partition(7)}}.{{partition(0,1)}}.{{random(1)}}",
    "{{split(1,-)}}.{{split(2,ab)}}",
    "{{splitFromLeft(1,3)}}.{{SplitFromRight(2,3)}}",
    "{{slicefromleft(1,2)}}.{{SliceFromRight(2,3)}}",
    "{{left(1,2)}}.{{right(2,2)}}.{{left(1,0)}}",
    "$x.{{}}",
]
INVALID = [
    ("a.*", "b.$2"),
    ("a.*", "b.*"),
    ("a.>", "b"),
    ("a", "b.>"),
    ("a..b", "c"),
    ("a.*", "b..c"),
    ("a.*", "{{nothing(1)}}"),
    ("a.*", "{{wildcard()}}"),
    ("a.*", "{{wildcard(1,1)}}"),
    ("a.*", "{{wildcard(x)}}"),
    ("a.*", "{{partition(3,2)}}"),
    ("a.*", "{{partition(99999999999,1)}}"),
    ("a.*", "{{left(1)}}"),
]


def stream(src, dest):
    return {"name": "T", "subjects": ["a.>"], "subject_transform": {"src": src, "dest": dest}}


@pytest.mark.parametrize(
    ("dest", "subjects", "numbers"),
    [
        ("{{partition(3,1)}}", [f"customerid{n}.x" for n in range(1, 7)], "021210"),
        ("{{partition(10,1,2)}}", ["1.a", "1.b", "2.b", "2.a"], "1092"),
    ],
)
def test_partition_gives_the_numbers_of_nats(dest, subjects, numbers):
    transform = Transform("*.*", dest)
    assert b"".join(transform.apply(each.encode()) for each in subjects) == numbers.encode()


async def test_every_function_gives_what_nats_server_gives(nats_server):
    client, random = await nats_server.raw(), Random(0)
    for dest in (f"to.{function}.>" for function in FUNCTIONS):
        assert "error" not in await client.api("STREAM.CREATE.T", stream("a.*.*.>", dest))
        transform = Transform("a.*.*.>", dest, random)
        for _ in range(25):
            tokens = ["x" + "".join(random.choices("ab1-", k=random.randrange(9))) for _ in "1234"]
            subject = ".".join(["a", *tokens[: random.randint(3, 4)]])
            seq = (await client.request(subject)).json()["seq"]
            stored = (await client.api("STREAM.MSG.GET.T", {"seq": seq}))["message"]["subject"]
            assert transform.apply(subject.encode()) == stored.encode(), (dest, subject)
        await client.api("STREAM.DELETE.T")


async def test_what_nats_server_refuses_is_refused(nats_server):
    client = await nats_server.raw()
    for src, dest in INVALID:
        assert "error" in await client.api("STREAM.CREATE.T", stream(src, dest)), (src, dest)
        with pytest.raises(TransformError):
            Transform(src, dest)


@given(st.sampled_from(FUNCTIONS), st.lists(st.text("ab-é", min_size=1), min_size=2, max_size=2))
def test_result_is_a_subject_within_the_reach(dest, tokens):
    transform = Transform("*.*", dest, Random(0))
    result = transform.apply(".".join(tokens).encode())
    assert is_valid_literal(result) and matches(transform.result_filter, result)


def test_subject_outside_the_source_is_not_transformed():
    assert Transform("a.*", "b.$1").apply(b"a.x.y") is None


def mapped(*mappings, subject=b"a"):
    table = Mappings([SubjectMapping(*each) for each in mappings], Random(0))
    counts = Counter(table.apply(subject) for _ in range(5000))
    return {result: round(count / 500) for result, count in counts.items()}


def test_weights_share_messages_and_the_rest_keep_their_subject():
    assert mapped(("a", "b", 50), ("a", "c", 20)) == {b"b": 5, b"c": 2, b"a": 3}


def test_source_as_its_own_destination_drops_the_rest():
    assert mapped(("a", "a", 70)) == {b"a": 7, None: 3}


@given(
    st.lists(st.sampled_from(["a", "*", "a.*", "*.b", "a.>", ">", "a+"]), unique=True),
    st.lists(st.sampled_from(["a", "b", "aa", "a+"]), min_size=1, max_size=3),
)
def test_first_matching_source_applies_once(sources, tokens):
    subject = ".".join(tokens).encode()
    pairs = [(src, f"a.{n}.>" if ">" in src else f"a.{n}") for n, src in enumerate(sources)]
    results = (Transform(*pair).apply(subject) for pair in pairs)
    table = Mappings([SubjectMapping(*pair) for pair in pairs], Random(0))
    assert table.apply(subject) == next(filter(None, results), subject)


@pytest.mark.parametrize(
    ("mappings", "problem"),
    [
        ([("a", "b", 60), ("a", "c", 50)], "add up to more than 100"),
        ([("a", "b", 10), ("a", "b", 10)], "one destination twice"),
        ([("a", "")], "needs both"),
        ([("a", "$1")], "out of range"),
    ],
)
def test_unsound_mappings_are_refused(mappings, problem):
    with pytest.raises(ValueError, match=problem):
        mapped(*mappings)
