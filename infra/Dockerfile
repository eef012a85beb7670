# From the checkout's root: docker build -f infra/Dockerfile -t satdet .
# One image for every node, since Ray needs the same Python on all of them. torch's wheel brings CUDA's libraries.
FROM python:3.14-slim-bookworm

# Triton builds its launcher with gcc, and torch.compile needs g++. KubeRay's probes call wget, Ray's
# launcher rsync and ps, and rasterio's wheel needs libexpat.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libexpat1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/satdet
COPY pyproject.toml constraints.txt README.md ./
COPY configs configs
COPY data_io data_io
COPY detectors detectors
COPY ray_jobs ray_jobs
COPY satdet satdet
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[stack]" && useradd --create-home --uid 1000 satdet

USER 1000
WORKDIR /home/satdet
# `ray up` reads HOME from here. NVIDIA's runtime shows no GPU without its two variables, and GKE mounts
# the driver under /usr/local/nvidia.
ENV HOME=/home/satdet NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
