# Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t segtrial .
#   docker build -f docker/Dockerfile --target gpu -t segtrial:gpu .
# The GPU variant takes CUDA from TensorFlow's own wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm AS base
RUN pip install --no-cache-dir "uv>=0.9,<1" \
    && useradd --create-home --uid 1000 segtrial \
    && install -d -o segtrial /workspace /mlflow /prefect
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
ENV PATH=/opt/venv/bin:$PATH SEGTRIAL_WORKSPACE=/workspace
WORKDIR /src
COPY pyproject.toml uv.lock README.md LICENSE ./

FROM base AS gpu
RUN uv sync --locked --no-dev --no-install-project --extra postgres --extra s3 --extra cuda
COPY segtrial segtrial
RUN uv sync --locked --no-dev --no-editable --extra postgres --extra s3 --extra cuda
USER segtrial
WORKDIR /workspace
CMD ["segtrial", "--help"]

FROM base AS cpu
RUN uv sync --locked --no-dev --no-install-project --extra postgres --extra s3
COPY segtrial segtrial
RUN uv sync --locked --no-dev --no-editable --extra postgres --extra s3
USER segtrial
WORKDIR /workspace
CMD ["segtrial", "--help"]
