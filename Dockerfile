# An image for `kvspan serve`, and for the Ray nodes of examples/rayjob.yaml.
# This file has never been built. docs/deployment.md says how to use it.
FROM python:3.11-slim-bookworm

# The CPU kernels and Triton's launchers are compiled on first use. KubeRay's probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers wget \
    && rm -rf /var/lib/apt/lists/*

# torch brings the CUDA libraries, so the host needs only its driver and NVIDIA's container toolkit.
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt torch
COPY . /tmp/kvspan
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt /tmp/kvspan && rm -rf /tmp/kvspan

RUN useradd --create-home --uid 1000 kvspan && install --directory --owner kvspan /models
USER 1000
WORKDIR /home/kvspan
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000 50051
ENTRYPOINT ["kvspan"]
CMD ["--help"]
