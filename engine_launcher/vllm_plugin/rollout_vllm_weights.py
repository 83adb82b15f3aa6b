"""Lets vLLM's workers take weights from shared memory. Use it with `--worker-extension-cls`."""

from typing import Any


class WeightReceiver:
    def rollout_weights(self: Any, request: dict[str, Any]) -> dict[str, Any]:
        """Called through /collective_rpc, whose arguments are JSON."""
        from rollout_weights.receiver import answer

        try:
            model = self.get_model()
        except NotImplementedError:
            return {"error": f"{type(self).__name__} does not give its model"}
        return answer(request, model, lambda tensors: self.reload_weights(weights_iterator=tensors))
