# Never built: see docs/deploying.md.
#   docker build -f deploy/Dockerfile -t serrate .
FROM python:3.12-slim

# Triton compiles a small launcher in C when a kernel first runs. PyTorch's wheel brings CUDA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

# For example text,tensorrt or text,ray.
ARG EXTRAS=text
COPY pyproject.toml README.md LICENSE /src/
COPY plugins /src/plugins
COPY engine_builder /src/engine_builder
COPY server /src/server
RUN pip install --no-cache-dir "/src[$EXTRAS]" && rm -rf /src

RUN useradd --create-home --uid 1000 serrate
USER 1000
WORKDIR /home/serrate
ENV ORT_DISABLE_TELEMETRY=1
# GKE mounts the driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000
CMD ["serve-engine", "/models/model.engine", "--host", "0.0.0.0"]
