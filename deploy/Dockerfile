# From the repository's root: docker build -f deploy/Dockerfile -t pennon .
FROM rust:1.95-bookworm AS build
# Debian keeps only the newest version of a package, so a pinned one would stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
# The mounts keep Lance built from one image to the next.
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --release && cp target/release/pennon /pennon

FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --no-log-init --home-dir /var/lib/pennon pennon \
    && install -d -o pennon -g pennon -m 700 /var/lib/pennon /var/cache/pennon
COPY --from=build /pennon /usr/local/bin/pennon
USER 65532:65532
ENV XDG_CACHE_HOME=/var/cache
# So that a store in the default folder outlives its container.
VOLUME /var/lib/pennon
WORKDIR /var/lib/pennon
EXPOSE 7433
ENTRYPOINT ["pennon"]
CMD ["serve", "--listen", "0.0.0.0:7433"]
