# From the repository root: docker build -f deploy/Dockerfile -t streamnb .
FROM python:3.15-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY streamnb streamnb
COPY consumers consumers
COPY deploy/compile_kernels.py ./
# Kernels for a generic CPU run on any host of the same architecture.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/streamnb/kernels
RUN python -m venv /opt/streamnb
RUN /opt/streamnb/bin/pip install --no-cache-dir --only-binary :all: \
    --constraint constraints.txt ".[s3,avro,protobuf,msk,xlsx]"
RUN /opt/streamnb/bin/python -I compile_kernels.py

FROM python:3.15-slim
COPY --from=build /opt/streamnb /opt/streamnb
COPY deploy/entrypoint /opt/streamnb/bin/entrypoint
RUN install -d -o 10001 -g 10001 /data
# No VOLUME: an anonymous volume would satisfy the mount check, but be lost with the container.
ENV PATH=/opt/streamnb/bin:$PATH \
    NUMBA_CPU_NAME=generic \
    STREAMNB_CONFIG=/etc/streamnb/streamnb.toml \
    STREAMNB_SNAPSHOTS_MUST_BE_MOUNTED=true
USER 10001:10001
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["entrypoint"]
CMD ["run", "--host", "0.0.0.0"]
