# tunecli for NVIDIA cards. Untested: see docs/install.md.
# torch's wheel brings CUDA's libraries, and the host lends its driver, so no CUDA image is needed.
FROM python:3.12-slim

# Triton compiles a launcher at run time, with gcc and this image's Python headers. g++ builds the CPU's kernels.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc g++ && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, so that a change to tunecli doesn't download it again.
COPY constraints.txt /opt/tunecli/
RUN pip install --no-cache-dir --constraint /opt/tunecli/constraints.txt torch

# Such as "[tensorboard,onnx]".
ARG EXTRAS=""
COPY . /opt/tunecli
RUN pip install --no-cache-dir --constraint /opt/tunecli/constraints.txt "/opt/tunecli${EXTRAS}"

# With --user there is neither a home for the caches nor a name, which torch asks for.
RUN mkdir --mode=1777 /cache /data
ENV HOME=/cache USER=tunecli
WORKDIR /data
ENTRYPOINT ["tunecli"]
CMD ["--help"]
