FROM rust:1.95-trixie AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked --package flowrig

FROM debian:trixie-slim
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
