"""Serves a model: `python -m engine_launcher.embedded MODEL`. If ROLLOUT_API_KEY is set, requests need that key."""

import argparse
import logging
import os
import threading

import torch
import transformers
from aiohttp import web
from uvloop import new_event_loop

from engine_launcher.embedded.runner import Runner
from engine_launcher.embedded.scheduler import Scheduler
from engine_launcher.embedded.server import Server
from engine_launcher.kinds.base import HOST, KEEPALIVE_SECONDS
from rollout.errors import require
from rollout.model import load_tokenizer

log = logging.getLogger("engine_launcher.embedded")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a Hugging Face folder or hub name")
    parser.add_argument("--host", default=HOST, help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="precision")
    parser.add_argument("--seed", type=int, default=0, help="for requests without a seed")
    parser.add_argument("--max-model-len", type=int, help="a context shorter than the model's")
    parser.add_argument("--max-batch", type=int, default=256, help="requests that run at once")
    parser.add_argument(
        "--max-batch-tokens",
        type=int,
        default=65536,
        help="bounds running requests times the longest of them",
    )
    parser.add_argument("--prefix-cache-tokens", type=int, default=16384, help="prompt tokens kept for reuse")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, arguments.dtype)
    runner = Runner(arguments.model, dtype, device, arguments.prefix_cache_tokens, arguments.trust_remote_code)
    context_length = arguments.max_model_len or runner.context_length
    require(context_length <= runner.context_length, f"max_model_len is over the model's {runner.context_length}")
    scheduler = Scheduler(runner, arguments.max_batch, arguments.max_batch_tokens)
    tokenizer = load_tokenizer(arguments.model, arguments.trust_remote_code)
    server = Server(scheduler, tokenizer, arguments.model, context_length, arguments.seed)
    threading.Thread(target=scheduler.run_forever, name="scheduler", daemon=True).start()
    log.info("Serving %s on %s in %s, on port %d", arguments.model, device, arguments.dtype, arguments.port)
    web.run_app(
        server.application(os.environ.get("ROLLOUT_API_KEY")),
        host=arguments.host,
        port=arguments.port,
        backlog=4096,
        keepalive_timeout=KEEPALIVE_SECONDS,
        handler_cancellation=True,
        # Without handlers SIGTERM ends the process at once, and it has nothing to save.
        handle_signals=False,
        access_log=None,
        print=None,
        loop=new_event_loop(),
    )


if __name__ == "__main__":
    main()
