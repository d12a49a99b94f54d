# docker build --target rasa -t hvd-rasa:rasa .    The other targets: asr, rasa-cuda, asr-cuda.
# launch/envs pins the Python packages, and also the CUDA libraries that TensorFlow loads. NVIDIA's
# images are not used, since they lack libdevice and ptxas, or the right cuDNN.
ARG BASE=debian:12.11-slim

FROM ubuntu:22.04 AS cuda-base
# These have NVIDIA's container runtime mount the driver. Some clusters put it in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV PATH=/opt/hvd-rasa/env/bin:/usr/local/nvidia/bin:$PATH LANG=C.UTF-8
ENV LD_LIBRARY_PATH=/opt/hvd-rasa/env/cuda/lib:/usr/local/nvidia/lib64
ENV XLA_FLAGS=--xla_gpu_cuda_data_dir=/opt/hvd-rasa/env/cuda

FROM ubuntu:22.04 AS asr-cuda-build
COPY . /opt/hvd-rasa/source
RUN HOROVOD_GPU_OPERATIONS=NCCL /opt/hvd-rasa/source/launch/image/build asr

FROM cuda-base AS asr-cuda
COPY --from=asr-cuda-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
USER 1000
WORKDIR /project
CMD ["hvd-rasa", "doctor"]

FROM ubuntu:22.04 AS rasa-cuda-build
COPY . /opt/hvd-rasa/source
RUN HOROVOD_GPU_OPERATIONS=NCCL /opt/hvd-rasa/source/launch/image/build rasa

FROM cuda-base AS rasa-cuda
COPY --from=rasa-cuda-build /opt/hvd-rasa /opt/hvd-rasa
RUN /opt/hvd-rasa/source/launch/image/runtime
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
