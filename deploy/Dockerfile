# From the repository's root: docker build -f deploy/Dockerfile -t rubrium .
# The torch package brings CUDA's libraries, so neither stage needs a CUDA image.
FROM python:3.12-slim-bookworm AS base
COPY requirements.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*
COPY --from=rust:1.100-slim-bookworm /usr/local/cargo /usr/local/cargo
COPY --from=rust:1.100-slim-bookworm /usr/local/rustup /usr/local/rustup
ENV PATH=/usr/local/cargo/bin:$PATH \
    RUSTUP_HOME=/usr/local/rustup \
    LIBTORCH=/usr/local/lib/python3.12/site-packages/torch
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/source/target --mount=type=cache,target=/root/.cargo \
    pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM base
RUN apt-get update && apt-get install --yes --no-install-recommends procps && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl && useradd --uid 1000 --create-home --home-dir /work rubrium
COPY deploy/launch.sh /usr/local/bin/
USER 1000
# Downloaded weights and cached verdicts go under the home folder, so they last as long as the runs do.
ENV HOME=/work
WORKDIR /work
ENTRYPOINT ["rubrium"]
CMD ["--help"]
