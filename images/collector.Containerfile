# From the project's folder: docker build -f images/collector.Containerfile -t REGISTRY/trainmeter-collector:VERSION .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && python3 images/assemble.py --out /images

FROM scratch
COPY --from=build /images/trainmeter-collector /
USER 65532:65532
ENV PATH=/trainmeter
ENTRYPOINT ["/trainmeter/trainmeter"]
