# docker build --target rasa -t hvd-rasa:rasa .    The other targets: asr, rasa-cuda, asr-cuda.
# launch/envs/*.lock pin the Python packages. Each CUDA is the one that its TensorFlow was built for.
ARG BASE=debian:12.11-slim
ARG RASA_CUDA=nvidia/cuda:11.8.0-cudnn8
ARG ASR_CUDA=nvidia/cuda:12.5.1-cudnn

FROM ${ASR_CUDA}-devel-ubuntu22.04 AS asr-cuda-build
COPY . /opt/hvd-rasa/source
RUN HOROVOD_GPU_OPERATIONS=NCCL /opt/hvd-rasa/source/launch/image/build asr

FROM ${ASR_CUDA}-runtime-ubuntu22.04 AS asr-cuda
COPY --from=asr-cuda-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
ENV PATH=/opt/hvd-rasa/env/bin:$PATH LANG=C.UTF-8
USER 1000
WORKDIR /project
CMD ["hvd-rasa", "doctor"]

FROM ${RASA_CUDA}-devel-ubuntu22.04 AS rasa-cuda-build
COPY . /opt/hvd-rasa/source
RUN HOROVOD_GPU_OPERATIONS=NCCL /opt/hvd-rasa/source/launch/image/build rasa

FROM ${RASA_CUDA}-runtime-ubuntu22.04 AS rasa-cuda
COPY --from=rasa-cuda-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
ENV PATH=/opt/hvd-rasa/env/bin:$PATH LANG=C.UTF-8
USER 1000
WORKDIR /project
CMD ["hvd-rasa", "doctor"]

FROM ${BASE} AS asr-build
COPY . /opt/hvd-rasa/source
RUN /opt/hvd-rasa/source/launch/image/build asr

FROM ${BASE} AS asr
COPY --from=asr-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
ENV PATH=/opt/hvd-rasa/env/bin:$PATH LANG=C.UTF-8
USER 1000
WORKDIR /project
CMD ["hvd-rasa", "doctor"]

FROM ${BASE} AS rasa-build
COPY . /opt/hvd-rasa/source
RUN /opt/hvd-rasa/source/launch/image/build rasa

FROM ${BASE} AS rasa
COPY --from=rasa-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
ENV PATH=/opt/hvd-rasa/env/bin:$PATH LANG=C.UTF-8
USER 1000
WORKDIR /project
CMD ["hvd-rasa", "doctor"]
