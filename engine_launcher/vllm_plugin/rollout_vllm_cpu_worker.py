"""vLLM's CPU worker, with a reload that works for a mixture of experts. Use it with `--worker-cls`.

The CPU kernel reads the experts' weights in a packed layout. vLLM 0.32.0 packs them only when it first builds that
kernel, so after a reload the kernel reads plain weights as if they were packed.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.cpu_worker import CPUWorker


class RepackingWorker(CPUWorker):
    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        methods = (getattr(layer, "quant_method", None) for layer in self.model_runner.get_model().modules())
        kernels = {method: method.moe_kernel for method in methods if isinstance(method, UnquantizedFusedMoEMethod)}
        # A layer without a kernel is loaded as at the start, and so packed once, also by a release without the fault.
        for method in kernels:
            method.moe_kernel = None
        try:
            super().reload_weights(*arguments, **options)
        finally:
            # Layers that got no weights keep their old ones, and the kernel for those.
            for method, kernel in kernels.items():
                method.moe_kernel = method.moe_kernel or kernel
