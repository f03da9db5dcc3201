"""Every API call is declared once, is reachable, and is checked as it should be."""

import re
from collections import Counter

import pytest
from msgspec import inspect, json
from msgspec.structs import replace

from jetray.gateway.api.call_table import CALLS, effects_of, find_call
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.stream_api import StreamConfig
from jetray.wire.api_call import UNKNOWN_CALL, ApiCall, Permission, Retry, declared_in
from jetray.wire.api_effects import Effects
from tests.support.modules import import_all

HANDLED = [call for call in CALLS.values() if call.handler is not UNKNOWN_CALL.handler]

# Config fields that name where the server publishes, listens or reads, each with a config in which
# it says `x`. `wire/api_effects.py` must turn each into an effect.
CHECKED_FIELDS = {
    "stream.subjects": {"subjects": ["x"]},
    "stream.mirror.name": {"mirror": {"name": "x"}},
    "stream.mirror.external.api": {"mirror": {"name": "S", "external": {"api": "x"}}},
    "stream.sources.name": {"sources": [{"name": "x"}]},
    "stream.sources.external.api": {"sources": [{"name": "S", "external": {"api": "x"}}]},
    "stream.republish.dest": {"republish": {"dest": "x"}},
    "consumer.deliver_subject": {"config": {"deliver_subject": "x"}},
    "consumer.metadata": {"config": {"metadata": {"jetray.dead_letter": "x"}}},
}
# Text fields that reach nothing new: labels and times, filters that only narrow, transforms of
# what is stored, and settings that jetray refuses.
HARMLESS_FIELDS = re.compile(
    r"stream\.(name|description|metadata|placement\.(cluster|tags|preferred)|republish\.src)"
    r"|stream\.subject_transform\.(src|dest)"
    r"|stream\.(mirror|sources)\.(opt_start_time|filter_subject|subject_transforms\.(src|dest))"
    r"|stream\.(mirror|sources)\.(consumer|external\.deliver)"
    r"|consumer\.(name|durable_name|description|opt_start_time|pause_until|sample_freq)"
    r"|consumer\.(filter_subjects?|deliver_group|priority_groups)"
)


def subject_of(call):
    return re.sub(r"<\w+>|(?<=\.)>$", "x", call.subject.removesuffix("[.>]")).encode()


def text_fields(path, kind):
    """The path of each field, however deep, that can hold free text."""
    match kind:
        case inspect.StructType():
            for field in kind.fields:
                yield from text_fields(f"{path}.{field.encode_name}", field.type)
        case inspect.UnionType():
            for each in kind.types:
                yield from text_fields(path, each)
        case inspect.CollectionType():
            yield from text_fields(path, kind.item_type)
        case inspect.Metadata():
            yield from text_fields(path, kind.type)
        case inspect.IntType() | inspect.BoolType() | inspect.LiteralType() | inspect.NoneType():
            pass
        case _:
            yield path


@pytest.fixture(scope="module")
def declared():
    """Each call that any module or class of jetray holds, with that module's name."""
    found = []
    for module in import_all():
        name = module.__name__
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        own = [each for each in classes if each.__module__ == name]
        found += [(name, call) for call in declared_in(module, *own)]
    return [(name, call) for name, call in found if call.subject != UNKNOWN_CALL.subject]


def test_a_declaration_must_state_its_permission_and_its_retry():
    with pytest.raises(TypeError, match="retry"):
        ApiCall("$JS.API.X", Permission.USER)
    with pytest.raises(TypeError, match="permission"):
        ApiCall("$JS.API.X", retry=Retry.NEVER)


def test_an_action_has_one_declaration_and_at_most_one_handler_in_the_gateway(declared):
    handlers = Counter((call.action, name.startswith("jetray.gateway.")) for name, call in declared)
    assert len(handlers) > 80
    assert [key for key, count in handlers.items() if count > 1] == []
    first = {}
    for _, call in declared:
        assert first.setdefault(call.action, replace(call, handler=None)) == replace(
            call, handler=None
        )


def test_clients_reach_every_call_but_the_internal_ones(declared):
    for name, call in declared:
        internal = call.permission is Permission.INTERNAL
        assert internal != call.subject.startswith("$"), call.subject
        if internal:
            for prefix in (b"$JS.API.", b"$JETRAY."):
                assert find_call(prefix + call.action.encode() + b".x.x")[0].action != call.action
        else:
            found, names = find_call(subject_of(call))
            assert found in HANDLED, f"call_table.py does not collect the calls of {name}"
            assert (found.subject, found.accepts(names)) == (call.subject, True)


@pytest.mark.parametrize("call", HANDLED, ids=lambda call: call.action)
def test_a_call_that_reaches_beyond_its_account_needs_an_operator(call):
    if re.match(r"(META|SERVER|ACCOUNT|CLUSTER|NODE)\.|STATUS|STREAM\.RECOVER", call.action):
        assert call.permission is Permission.OPERATOR
    if call.subject.startswith("$JETRAY.GROUP."):
        assert effects_of(subject_of(call), b"").reads == ["x"]


def test_only_the_listed_calls_are_open_to_whoever_may_publish_to_their_subject():
    """Add a call here only if it stays within the account, and shows no stored message."""
    listed = """
        INFO $JS.SNAPSHOT
        STREAM.NAMES STREAM.LIST STREAM.DELETE STREAM.PURGE STREAM.MSG.DELETE STREAM.CANCEL_MOVE
        STREAM.LEADER.STEPDOWN STREAM.PEER.REMOVE STREAM.PEER.EVACUATE
        CONSUMER.NAMES CONSUMER.LIST CONSUMER.INFO CONSUMER.DELETE CONSUMER.PAUSE CONSUMER.RESET
        CONSUMER.UNPIN CONSUMER.LEADER.STEPDOWN CONSUMER.PEER.REMOVE CONSUMER.PEER.EVACUATE
    """
    unchecked = {call.action for call in HANDLED if call.permission is Permission.USER}
    assert unchecked == set(listed.split())


async def test_a_call_that_shows_messages_is_refused_to_a_user_who_may_not_read_one(
    jetray_with_users,
):
    ordinary = await jetray_with_users.raw(auth_token="ordinary")
    restricted = await jetray_with_users.raw(auth_token="restricted")
    await ordinary.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s.*"]})
    get = "$JS.API.STREAM.MSG.GET.S"
    assert await restricted.violations_of(get) == ['Subscription to "s.secret"']
    assert await ordinary.violations_of(get) == []


@pytest.mark.parametrize(
    "subject",
    [b"$JETRAY.NEW", b"$JS.API.META.NEW", b"$JS.API.SERVER.REMOVE.x", b"$SYS.REQ.USER.INFO.x"],
)
def test_an_undeclared_subject_of_the_operators_needs_an_operator(subject):
    assert find_call(subject)[0].permission is Permission.OPERATOR


@pytest.mark.parametrize("call", HANDLED, ids=lambda call: call.action)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"1", b'{"config": 1}', b'{"sources": [[]]}'])
def test_a_permission_check_never_fails_on_a_bad_body(call, body):
    assert isinstance(effects_of(subject_of(call), body), Effects)


def test_a_bad_field_does_not_hide_the_others_from_the_check():
    config = {"name": False, "zzz": 1, "subjects": [1, "a"], "republish": {"src": 1, "dest": "b"}}
    effects = effects_of(b"$JS.API.STREAM.RESTORE.S", json.encode({"config": config}))
    assert (effects.subscribes, effects.publishes) == ([b"a"], [b"b"])


def test_a_filter_keeps_its_dots():
    call, names = find_call(b"$JS.API.CONSUMER.CREATE.S.C.a.*.>")
    assert (call.action, names, call.accepts(names)) == (
        "CONSUMER.CREATE",
        ["S", "C", "a.*.>"],
        True,
    )


def test_every_text_field_of_a_config_is_checked_or_known_to_be_harmless():
    fields = {
        *text_fields("stream", inspect.type_info(StreamConfig)),
        *text_fields("consumer", inspect.type_info(ConsumerConfig)),
    }
    assert {each for each in fields if not HARMLESS_FIELDS.fullmatch(each)} == set(
        CHECKED_FIELDS
    ), (
        "if the field makes the server publish, subscribe or read, add it to wire/api_effects.py"
        " and to CHECKED_FIELDS; if not, add it to HARMLESS_FIELDS"
    )


@pytest.mark.parametrize("field", CHECKED_FIELDS)
def test_a_checked_field_becomes_an_effect(field):
    subject = f"$JS.API.{field.partition('.')[0].upper()}.CREATE.S".encode()
    effects = effects_of(subject, json.encode(CHECKED_FIELDS[field]))
    reached = [*effects.publishes, *effects.subscribes, effects.delivers_to]
    assert any(b"x" in each.split(b".") for each in reached)
