# From the repository's root:
#   docker build -f node/Dockerfile -t p2psync .
#   docker build -f node/Dockerfile -t p2psync-vllm --build-arg BASE=vllm/vllm-openai:v0.32.0 .
# BASE is a Debian or an Ubuntu whose python3 has pip and its headers.
ARG BASE=python:3.13-slim
FROM ${BASE}

# Like "serve,s3". vLLM's image needs none.
ARG EXTRAS=""
# "cpu" takes torch from PyTorch's own index, without several GB of CUDA. Only for a base that has no torch.
ARG TORCH_BACKEND=""

# hadolint ignore=DL3066
USER root
RUN --mount=type=bind,target=/src sh /src/scripts/install-in-image.sh "${EXTRAS}" "${TORCH_BACKEND}"

# Group 0 may write there too, for platforms that choose the user's id themselves.
RUN useradd --no-log-init --uid 10001 --gid 0 --home-dir /var/lib/p2psync p2psync \
    && install -d -o p2psync -g 0 -m 770 /var/lib/p2psync
ENV HOME=/var/lib/p2psync \
    NUMBA_CACHE_DIR=/var/lib/p2psync/.cache/numba \
    PYTHONUNBUFFERED=1
USER 10001:0
WORKDIR /var/lib/p2psync
VOLUME /var/lib/p2psync
EXPOSE 4001

# With no shell around it, the command gets the SIGTERM of `docker stop`.
ENTRYPOINT ["p2psync"]
CMD ["join", "--config", "/etc/p2psync/p2psync.toml"]
