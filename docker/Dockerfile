# From the root of a checkout:
#   docker build -f docker/Dockerfile --target cpu -t outrider:cpu .
#   docker build -f docker/Dockerfile --target cuda -t outrider:cuda .

FROM python:3.11-slim-bookworm AS base
# Ray's cluster launcher needs ssh and rsync in the container, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync tini wget \
    && rm -rf /var/lib/apt/lists/*
# The empty bootstrap config keeps a Ray head from querying cloud metadata services.
# Volumes and the launcher's token are mounted at .cache and in .ray, which Docker would otherwise create for root.
RUN useradd --create-home --uid 1000 --shell /bin/bash outrider \
    && mkdir /home/outrider/.cache /home/outrider/.ray \
    && echo '{}' > /home/outrider/ray_bootstrap_config.yaml \
    && chown --recursive outrider: /home/outrider
# `ray up` looks for HOME in the image's settings, and without it puts Ray's token under /root.
ENV HOME=/home/outrider \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_worker_niceness=0
COPY constraints.txt /opt/constraints.txt
WORKDIR /home/outrider
EXPOSE 8000
# A first start downloads the model and compiles the kernels.
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m \
    CMD ["wget", "--quiet", "--no-proxy", "--output-document=/dev/null", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["tini", "--"]
# It needs OUTRIDER_API_KEY, since it listens beyond the container's loopback.
CMD ["outrider", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]

FROM base AS wheel
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheel /src

# torch's wheels bring the CUDA libraries, NCCL and Triton, and the container runtime brings the driver.
FROM base AS cuda
# Triton compiles a small launcher for each kernel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# `ray up` gives `--runtime=nvidia` and no `--gpus`, so the image itself must ask for the devices.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN pip install --constraint /opt/constraints.txt torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --constraint /opt/constraints.txt /wheel/*.whl
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /opt/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --constraint /opt/constraints.txt /wheel/*.whl
USER 1000
