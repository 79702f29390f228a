FROM rust:1.95-trixie AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked --package flowrig

# NVRTC and NCCL for CUDA 12 work with every driver since version 525.
FROM python:3.13-slim-trixie AS nvidia
RUN pip install --no-cache-dir --no-deps --target /wheel nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-nccl-cu12==2.27.5 \
    && rm /wheel/nvidia/cuda_nvrtc/lib/*.alt.*

FROM debian:trixie-slim AS base
# More Debian packages, such as those that a GPU's driver needs.
ARG PACKAGES=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates $PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /cache
COPY LICENSE /usr/share/doc/flowrig/LICENSE
COPY --from=build /src/target/release/flowrig /usr/local/bin/flowrig
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
ENV HF_HOME=/cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["flowrig"]

# `--target cuda` builds this one. NVIDIA's container runtime adds the driver to it.
FROM base AS cuda
COPY --from=nvidia /wheel/nvidia/cuda_nvrtc/lib /wheel/nvidia/nccl/lib /usr/local/cuda/lib64/
COPY --from=nvidia /wheel/nvidia_cuda_nvrtc_*.dist-info/licenses/License.txt /usr/share/doc/nvrtc/
COPY --from=nvidia /wheel/nvidia_nccl_*.dist-info/licenses/License.txt /usr/share/doc/nccl/
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility XDG_CACHE_HOME=/cache

# The last stage is the default.
FROM base
