"""Lets vLLM's workers take weights from shared memory. Use it with `--worker-extension-cls`."""

import json
from typing import Any


class WeightReceiver:
    def rollout_weights(self: Any, request: str) -> dict[str, Any]:
        """Called through /collective_rpc, with a request in JSON."""
        from rollout_weights.receiver import answer

        try:
            model = self.get_model()
        except NotImplementedError:
            return {"error": f"its {type(self).__name__} does not give the model"}
        fields = json.loads(request)
        result = answer(fields, model, lambda tensors: self.reload_weights(weights_iterator=tensors))
        # Of data-parallel ranks, only the first's result is returned, but any's exception. Elsewhere an exception
        # would leave the other workers' replies in vLLM's queues.
        if fields["action"] == "load" and "error" in result and self.parallel_config.data_parallel_index:
            raise RuntimeError(result["error"])
        return result
