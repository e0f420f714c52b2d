# docker build -f docker/Dockerfile --target cpu -t tideloop:cpu .
# docker build -f docker/Dockerfile --target cuda -t tideloop:cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS sources
RUN apt-get update && apt-get install -y --no-install-recommends g++ make && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY . .

FROM sources AS build-cpu
RUN make runtime VENV=/opt/tideloop CUDA=0

# The CUDA libraries come with torch, and the driver with the NVIDIA container runtime.
FROM sources AS build-cuda
RUN make runtime VENV=/opt/tideloop CUDA=1

FROM ${BASE} AS server
# Triton's Python process links to expat.
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 10001 tideloop && install -d -o tideloop -g root -m 775 /home/tideloop/.cache \
 && chmod 755 /home/tideloop
ENV PATH=/opt/tideloop/bin:${PATH}
WORKDIR /home/tideloop
COPY docker/healthcheck.py /opt/healthcheck.py
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["python", "/opt/healthcheck.py", "8080"]
# Inside a container, loopback is out of reach. The published ports decide who can connect.
ENTRYPOINT ["python", "-m", "deploy.serve_triton", "--triton_http_address", "0.0.0.0"]
CMD ["--hf_model_id_path", "HuggingFaceTB/SmolLM2-135M-Instruct"]

FROM server AS cuda
# The GPU kernel compiler builds a small C launcher when the server first starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# In the volume, so that compiled kernels outlast the container.
ENV TRITON_CACHE_DIR=/home/tideloop/.cache/triton CUDA_CACHE_PATH=/home/tideloop/.cache/cuda
COPY --from=build-cuda /opt/tideloop /opt/tideloop
USER tideloop

FROM server AS cpu
COPY --from=build-cpu /opt/tideloop /opt/tideloop
USER tideloop
