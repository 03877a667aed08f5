# One image for the head and the workers. From the repository's root:
#   docker build -f launch/Dockerfile -t REGISTRY/distquant:0.3.0 .
# torch's wheels bring their own CUDA libraries, so the host supplies only the driver.
FROM python:3.11-slim-bookworm

# `ray up` needs ssh and rsync in the container, and some of KubeRay's probes need wget.
# Triton builds its launchers with a C compiler, against the Python.h that this image has already.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md constraints.txt /src/
COPY distquant /src/distquant
# boto3 is for the autoscaler on AWS.
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[gcs,s3]" boto3 \
    && rm -rf /src

# GKE mounts the driver here, and sets no search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV RAY_USAGE_STATS_ENABLED=0 HF_HUB_DISABLE_TELEMETRY=1
