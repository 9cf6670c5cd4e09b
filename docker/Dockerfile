# From the repository's root:  docker build --file docker/Dockerfile --tag distlm .
#
# pip's default torch for Linux brings CUDA with it, so this image trains on CPUs and, run with --gpus, on GPUs.
# For a much smaller image for CPUs alone, add --build-arg TORCH_INDEX=URL, with the index of CPU builds
# that PyTorch's installation page gives.
FROM python:3.11-slim
ARG TORCH_INDEX=""

# KubeRay's probes use wget, and torch needs a C compiler to fuse a GPU's step.
RUN apt-get update && apt-get install --yes --no-install-recommends wget gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN /src/docker/install.sh /opt/distlm

# A login shell, in which KubeRay starts Ray, sets the PATH afresh.
RUN echo 'PATH=/opt/distlm/bin:$PATH' >/etc/profile.d/distlm.sh \
    && useradd --create-home --uid 1000 distlm \
    && install --directory --owner distlm /shared /mlflow
ENV PATH=/opt/distlm/bin:$PATH \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/distlm
CMD ["distlm", "--help"]
