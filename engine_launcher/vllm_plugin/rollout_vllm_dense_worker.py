"""vLLM's CPU worker for dense models, which loads new weights in place. Use it with `--worker-cls`.

vLLM packs each linear layer for its kernel and drops the plain matrix. So its reload must build every layer anew, and
no checksum can be taken. This keeps the matrices, for one more copy of them in memory.
"""

from typing import Any

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.worker.cpu_worker import CPUWorker

PLAIN_METHODS = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}
pack = utils.dispatch_cpu_unquantized_gemm


class InPlaceWorker(CPUWorker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: pack(layer, remove_weight=False)
        super().load_model(*arguments, **options)

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        model = self.model_runner.get_model()
        layers = [layer for layer in model.modules() if getattr(layer, "quant_method", None)]
        only_packs = {type(layer.quant_method).__name__ for layer in layers} <= PLAIN_METHODS
        if options.keys() != {"weights_iterator"} or not only_packs or hasattr(model, "process_weights_after_loading"):
            super().reload_weights(*arguments, **options)
            return
        model.load_weights(options["weights_iterator"])
        has_head = any(isinstance(layer, ParallelLMHead) for layer in layers)
        for layer in layers:
            # This drops the packed copy, whose memory the new one then takes.
            layer.cpu_linear = torch.nn.functional.linear
            # Embeddings beside a head are only looked up.
            if not (has_head and type(layer) is VocabParallelEmbedding):
                layer.quant_method.process_weights_after_loading(layer)
