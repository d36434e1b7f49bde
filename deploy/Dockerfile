# Build from the root of the checkout: docker build -f deploy/Dockerfile -t streamer .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY sharding sharding
COPY streamer streamer
RUN python -m venv /opt/streamer \
    && /opt/streamer/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/streamer /opt/streamer

# numba keys its cache on the CPU's model and features. Naming both keeps the kernels that are
# compiled below valid on machines other than the builder.
ARG CPU=generic
ENV NUMBA_CPU_NAME=$CPU \
    NUMBA_CPU_FEATURES="" \
    NUMBA_CACHE_DIR=/var/cache/streamer \
    PATH=/opt/streamer/bin:$PATH

RUN useradd --uid 10001 --create-home streamer \
    && install -d -o streamer /data "$NUMBA_CACHE_DIR"
USER 10001
WORKDIR /data

# A cache that is not writable is ignored, and `docker run --user` may specify any user.
RUN streamer demo \
    && python -c "from streamer.warmup import warm_up_kernels; warm_up_kernels()" \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR"

ENTRYPOINT ["streamer"]
CMD ["--help"]
