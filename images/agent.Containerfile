# From the project's folder: docker build -f images/agent.Containerfile -t REGISTRY/trainmeter-agent:VERSION .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && python3 images/assemble.py --out /images

FROM scratch
COPY --from=build /images/trainmeter-agent /
USER 65532:65532
ENV PATH=/trainmeter
ENTRYPOINT ["/trainmeter/trainmeter-agent"]
