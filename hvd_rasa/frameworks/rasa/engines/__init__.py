"""The engines, which run the models of `models/`: `native` on a CPU, the others on any device."""

from hvd_rasa.cluster.job import current_job


def trains_with_kernels() -> bool:
    job = current_job()
    return job.settings.engine == "native" or (job.settings.engine == "auto" and not job.device.gpu)
