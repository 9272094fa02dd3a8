# The daemon and its services, with bubblewrap 0.12.0 and Debian's /usr as the runtime. From the top of the checkout:
#   docker build -f deploy/Dockerfile -t sandbox-supervisor .
# The supervisor needs a dedicated Kubernetes node (deploy/kubernetes). Under nested Docker it is NO_GO.

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    libcap-dev libmnl-dev libnftnl-dev libseccomp-dev meson ninja-build python3-pip
RUN python3 -m pip install --break-system-packages ziglang==0.15.2

ADD --checksum=sha256:9760d007363e3abba7c747489910f9f82d9fca53ba3bd3282e396fa3c97a3314 \
    https://github.com/containers/bubblewrap/releases/download/v0.12.0/bubblewrap-0.12.0.tar.xz /bubblewrap/
WORKDIR /bubblewrap
RUN tar -xf bubblewrap-0.12.0.tar.xz --strip-components=1 \
    && meson setup out --buildtype=release -Dbash_completion=disabled -Dman=disabled -Dselinux=disabled \
        -Dtests=false -Dzsh_completion=disabled \
    && meson compile -C out \
    && install -m 755 out/bwrap /usr/local/bin/bwrap

WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY capability-shell capability-shell
COPY policy policy
COPY src src
# The binary embeds the programs that run inside a sandbox and the policy, and pins this bubblewrap.
RUN SANDBOX_SUPERVISOR_BWRAP=/usr/local/bin/bwrap cargo build --locked --release

FROM debian:bookworm-slim
# What operations can run. Each shipped profile's packages are in the documentation.
ARG RUNTIME_PACKAGES="python3"
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates libcap2 libmnl0 libnftnl11 libseccomp2 xfsprogs $RUNTIME_PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir /etc/sandbox-supervisor \
    && echo 'socketGroup = "65532"' >/etc/sandbox-supervisor/config.toml
COPY --from=build /usr/local/bin/bwrap /source/target/release/sandbox-supervisor /usr/local/bin/
ENTRYPOINT ["sandbox-supervisor"]
CMD ["serve"]
