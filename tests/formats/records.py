"""One encoded value of each stored schema, with no field at its default.

A running cluster leaves some fields at their defaults, such as those of a lost log. These records
cover them, so that a field that a later release fails to read cannot pass for one that was unset.
"""

import itertools

from msgspec import inspect, msgpack
from pyroaring import BitMap64

from tests.formats.schemas import STORED, declared, default_of


def encode(value):
    return msgpack.encode(value, enc_hook=BitMap64.serialize)


def decode(data, label):
    kind = list[declared(STORED[label])]
    return msgpack.decode(data, type=kind, dec_hook=lambda _, raw: BitMap64.deserialize(raw))


def make():
    """Each schema's label, and an encoded list with a value of each of its variants."""
    numbers = itertools.count(101)
    return {
        label: encode(_samples(inspect.type_info(declared(place)), numbers))
        for label, place in STORED.items()
    }


def _samples(info, numbers):
    """Values of a type: one, or one for each variant. Each number and text is used once."""
    match info:
        case inspect.Metadata():
            return _samples(info.type, numbers)
        case inspect.UnionType():
            return [value for each in info.types for value in _samples(each, numbers)]
        case inspect.StructType():
            return [info.cls(**{each.name: _not_default(each, numbers) for each in info.fields})]
        case inspect.CollectionType():
            items = _samples(info.item_type, numbers)
            return [tuple(items) if isinstance(info, inspect.VarTupleType) else items]
        case inspect.TupleType():
            return [tuple(_samples(each, numbers)[0] for each in info.item_types)]
        case inspect.DictType():
            values = _samples(info.value_type, numbers)
            return [{_samples(info.key_type, numbers)[0]: value for value in values}]
        case inspect.LiteralType():
            return list(reversed(info.values))
        case inspect.BoolType():
            return [True, False]
        case inspect.NoneType():
            return []
    number = next(numbers)
    return [
        {
            inspect.IntType: number,
            inspect.FloatType: number + 0.5,
            inspect.StrType: f"text {number}",
            inspect.AnyType: f"any {number}",
            inspect.BytesType: b"bytes %d" % number,
            inspect.CustomType: BitMap64([number]),
        }[type(info)]
    ]


def _not_default(field, numbers):
    return next(each for each in _samples(field.type, numbers) if each != default_of(field))
