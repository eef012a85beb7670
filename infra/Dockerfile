# From the checkout's root: docker build -f infra/Dockerfile -t satdet .
# One image for every node, since Ray needs the same Python on all of them. torch's wheel brings CUDA's libraries.
FROM python:3.14-slim-bookworm

# KubeRay's probes call wget, Ray's launcher rsync and ps, and rasterio's wheel needs libexpat.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 openssh-client procps rsync wget \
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
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
