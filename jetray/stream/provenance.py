"""Which subjects a stream can store beside its own, so that gateways can apply deny rules."""

from msgspec.structs import replace

from jetray.protocol.stream_api import StreamConfig
from jetray.protocol.stream_sources import SubjectTransform
from jetray.protocol.traffic import Route
from jetray.protocol.transforms import Transform


def with_intake(route: Route, config: StreamConfig) -> Route:
    origins, brings = [], []
    if (own := config.subject_transform) and own.dest:
        brings.append(Transform(own.src, own.dest).reach)
    for source in config.origins:
        for rule in source.subject_transforms or (SubjectTransform(source.filter_subject),):
            if rule.dest not in ("", rule.src):
                brings.append(Transform(rule.src, rule.dest).reach)
            elif rule.src in ("", ">") and not source.remote:
                origins.append(source.name)
            else:
                brings.append((rule.src or ">").encode())
    return replace(route, origins=tuple(origins), brings=tuple(brings))
