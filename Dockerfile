FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/slackwater \
    && /opt/slackwater/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[postgres,s3]'

FROM python:3.11-slim
# curl is for health checks, and Redis for `serve`, which runs everything in one container.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home slackwater \
    && install -d -o slackwater -m 700 /data /files
COPY --from=build /opt/slackwater /opt/slackwater
ENV PATH=/opt/slackwater/bin:$PATH SLACKWATER_DATA_DIR=/data
# By number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 8080 8081
ENTRYPOINT ["slackwater"]
CMD ["serve", "--host", "0.0.0.0"]
