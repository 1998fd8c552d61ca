# `docker build -t latentserve .` makes the image that deploy/rayservice.yaml runs.
# NOT BUILT: this file is linted, and no more.

# FlashInfer compiles with the toolkit of the `devel` image. Its version is that of torch's CUDA.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Triton needs the compiler and Python's headers, and KubeRay's probes need bash and wget.
# Ubuntu drops a package's old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bash build-essential ca-certificates python3 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/latentserve/source
COPY pyproject.toml constraints.txt README.md ./
COPY deploy/install.py deploy/
COPY cluster cluster
COPY workers workers
COPY kernels kernels
# A build sees no GPU, so CUDA is asked for outright. The package is copied in, not linked, to get its bytecode too.
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_NO_EDITABLE=1 \
    python3 deploy/install.py /opt/latentserve/venv --torch cuda --extras cuda

# The folder exists so that a volume mounted there belongs to the user.
# Without ray_bootstrap_config.yaml in its home, Ray's dashboard asks the cloud metadata addresses where it is.
RUN useradd --create-home --uid 10001 --user-group --shell /bin/bash latentserve \
    && install -d -o latentserve -g latentserve /home/latentserve/.cache \
    && echo 'provider: {type: local}' >/home/latentserve/ray_bootstrap_config.yaml
USER 10001:10001
WORKDIR /home/latentserve
ENV PATH=/opt/latentserve/venv/bin:$PATH \
    HOME=/home/latentserve \
    XDG_DATA_HOME=/home/latentserve/.cache/data \
    RAY_USAGE_STATS_ENABLED=0
# One volume holds the models, the compiled kernels and, under XDG_DATA_HOME, the store.
VOLUME /home/latentserve/.cache

EXPOSE 8000
CMD ["latentserve", "serve", "--host", "0.0.0.0"]
