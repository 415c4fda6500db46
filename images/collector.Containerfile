# From the project's folder: docker build -f images/collector.Containerfile -t REGISTRY/trainmeter-collector:VERSION .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && python3 images/assemble.py --out /images

FROM scratch
COPY --from=build /images/trainmeter-collector /
USER 65532:65532
# With --platform linux/amd64,linux/arm64, add --build-arg ARCHITECTURES=amd64,arm64.
ARG ARCHITECTURES=
ENV PATH=/trainmeter TRAINMETER_ARCHITECTURES=$ARCHITECTURES
ENTRYPOINT ["/trainmeter/trainmeter"]
