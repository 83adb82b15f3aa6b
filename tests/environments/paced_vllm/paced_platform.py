import torch
from vllm.platforms.interface import Platform, PlatformEnum


class PacedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    inference_mode = staticmethod(torch.no_grad)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "paced_worker.Worker"
        # That kind of cache needs CUDA's virtual memory.
        config.cache_config.enable_extensible_kv_cache = False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "no device"

    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def set_device(cls, device):
        """There is none."""
