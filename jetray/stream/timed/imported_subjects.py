"""Which subjects a stream can store beside its own, so that gateways can apply deny rules."""

from msgspec.structs import replace

from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.api.stream_sources import SubjectTransform
from jetray.protocol.transforms import Transform
from jetray.wire.gateway import LeaderClaim


def with_imported_subjects(route: LeaderClaim, config: StreamConfig) -> LeaderClaim:
    """Return the claim, with the streams and the subject filters that the stream imports."""
    origins, brings = [], []
    if (own := config.subject_transform) and own.dest:
        brings.append(Transform(own.src, own.dest).result_filter)
    for source in config.origins:
        for rule in source.subject_transforms or (SubjectTransform(source.filter_subject),):
            if rule.dest not in ("", rule.src):
                brings.append(Transform(rule.src, rule.dest).result_filter)
            elif rule.src in ("", ">") and not source.remote:
                origins.append(source.name)
            else:
                brings.append((rule.src or ">").encode())
    return replace(route, copied_streams=tuple(origins), imported_subjects=tuple(brings))
