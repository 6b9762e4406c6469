ARG BASE=python:3.14-slim
FROM ${BASE}

COPY pyproject.toml README.md /src/
COPY processor /src/processor
COPY producers /src/producers
# The image runs as any user, on a read-only root filesystem: it writes only to /state, /cache and /tmp.
RUN pip install --no-cache-dir '/src[aws,registry]' \
    && rm -r /src \
    && useradd --uid 1000 ripieno \
    && install --directory --mode 1777 /state /cache /home/ripieno

USER 1000
WORKDIR /home/ripieno
ENV RIPIENO_STATE_DIR=/state XDG_CACHE_HOME=/cache
ENTRYPOINT ["ripieno"]
CMD ["--help"]
