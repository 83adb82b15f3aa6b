"""vLLM's CPU worker, with a reload that works for a mixture of experts. Use it with `--worker-cls`.

The CPU kernel reads the experts' weights in a packed layout. vLLM 0.32.0 packs them only when it first builds that
kernel, so after a reload the kernel reads plain weights as if they were packed.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.worker.cpu_worker import CPUWorker


class RepackingWorker(CPUWorker):
    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        model = self.model_runner.get_model()
        layers = {
            layer.quant_method: layer
            for layer in model.modules()
            if isinstance(getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod)
            and hasattr(layer, "w13_weight")
        }
        kernels = {method: method.moe_kernel for method in layers}
        is_gpt_oss = self.model_config.hf_config.model_type == "gpt_oss"
        if is_gpt_oss and options.get("weights_iterator"):
            # They are read twice. They are views of shared memory, so this copies nothing.
            options["weights_iterator"] = list(options["weights_iterator"])
        # A layer without a kernel is loaded as at the start, and so packed once, also by a release without the fault.
        for method in layers:
            method.moe_kernel = None
        try:
            super().reload_weights(*arguments, **options)
            skipped = {method: layer for method, layer in layers.items() if method.moe_kernel is None}
            if skipped and is_gpt_oss and (options.get("weights_path") or options.get("weights_iterator")):
                self._load_in_place(model, skipped, options.get("weights_iterator"))
        finally:
            # Layers that got no weights keep their old ones, and the kernel for those.
            for method, kernel in kernels.items():
                method.moe_kernel = method.moe_kernel or kernel

    def _load_in_place(self, model: Any, layers: dict[Any, Any], given: list[Any] | None) -> None:
        """Loads gpt-oss's experts and sinks. Its loader copies them into a reload's placeholders, which are dropped."""
        weights = given or get_model_loader(self.load_config).get_all_weights(self.model_config, model)
        model.load_weights((name, weight) for name, weight in weights if ".experts." in name or name.endswith(".sinks"))
        for method, layer in layers.items():
            method.process_weights_after_loading(layer)
