# Takes the arguments of vLLM's image. Its commands have run on Debian 12, but Docker has never built it.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
# For --version: --build-arg COMMIT=$(git rev-parse HEAD)
ARG COMMIT
WORKDIR /source
COPY . .
RUN bash -c 'source tools/setup.sh && install_missing "${build_needs[@]}" "${package_needs[@]}"' \
 && cmake --preset release -DWINNOW_COMMIT="$COMMIT" && cmake --build --preset release \
 && cd build-release && cpack -G DEB

# The runtime image has NCCL.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
RUN --mount=from=build,source=/source/build-release,target=/build \
    apt-get update && apt-get install -y /build/winnow_*.deb && rm -rf /var/lib/apt/lists/*
ENV WINNOW_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["winnow", "serve"]
