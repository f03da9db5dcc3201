# jetray's image, for Docker, Compose and KubeRay. Build it from the root of the checkout:
#
#     docker build --file deploy/Dockerfile --tag jetray:0.1.0 .

FROM python:3.11-slim-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY requirements.lock ./
RUN python -m venv /opt/jetray \
    && python -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir --constraint requirements.lock uv
COPY . ./
# 0 leaves out the compiling, which takes a few minutes. jetray then runs slower.
ARG JETRAY_COMPILED=1
# A read-only root cannot cache bytecode, so every process would compile its imports again.
RUN /opt/uv/bin/uv pip install --no-cache --python /opt/jetray/bin/python --compile-bytecode \
    --constraints requirements.lock --build-constraints requirements.lock .

FROM python:3.11-slim-bookworm
# The official image has no bytecode for the standard library either.
RUN python -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)" \
    && groupadd --gid 10001 jetray \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-log-init jetray \
    && install --directory --owner jetray --group jetray /var/lib/jetray \
    && install -D --mode 644 /dev/null /etc/jetray/jetray.yaml
COPY --from=build /opt/jetray /opt/jetray
COPY --chmod=644 deploy/healthcheck.py /opt/jetray/
# The data is one level down, since a volume's own directory may belong to another user.
ENV PATH=/opt/jetray/bin:$PATH \
    HOME=/tmp \
    JETRAY_DATA=/var/lib/jetray/data
USER 10001:10001
VOLUME /var/lib/jetray
EXPOSE 4222 8222
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m --retries=3 \
    CMD ["python", "/opt/jetray/healthcheck.py"]
ENTRYPOINT ["jetray"]
CMD ["up", "--nodes=1", "--listen=0.0.0.0", "--config=/etc/jetray/jetray.yaml"]
