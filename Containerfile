# One image for a coordinator or a site. docs/federation/containers.md says how to use it.
ARG BASE=python:3.11-slim

FROM $BASE AS build
# Extras to install, separated by commas, such as "privacy,text".
ARG EXTRAS=privacy
# The index that has the wanted build of PyTorch. The default has the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# The compiler builds Potluck's extension, and stays out of the final image.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv /opt/potluck \
    && /opt/potluck/bin/pip install --no-cache-dir --constraint constraints.txt \
        --no-deps --index-url "$TORCH_INDEX" torch
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY examples examples
COPY src src
RUN /opt/potluck/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM $BASE
RUN useradd --uid 10001 --create-home --home-dir /var/lib/potluck potluck \
    && chmod 0700 /var/lib/potluck
COPY --from=build /opt/potluck /opt/potluck
ENV PATH=/opt/potluck/bin:$PATH \
    HOME=/var/lib/potluck \
    POTLUCK_STORE=/var/lib/potluck/store \
    POTLUCK_HOME=/var/lib/potluck/site
USER 10001
WORKDIR /var/lib/potluck
ENTRYPOINT ["potluck"]
CMD ["--help"]
