"""The Hydra callback that conf/config.yaml names."""

from typing import Any

from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from omegaconf import DictConfig


class ForgetConfigs(Callback):
    """Hydra holds two copies of each job's config until the sweep ends, some 250 KB a job.

    A job's callbacks end in reverse order, so those that a user adds still see them.
    """

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        job_return.cfg = job_return.hydra_cfg = None
