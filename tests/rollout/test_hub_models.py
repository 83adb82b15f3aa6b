"""Downloads of a hub model by the real huggingface_hub, from a hub on loopback that has faults."""

import asyncio
import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from huggingface_hub import constants
from safetensors.numpy import save, save_file

from engine_launcher.weights.untie import write_untied
from rollout.client.weights.folder import FolderTransport
from rollout.errors import InputError
from rollout.model import WEIGHT_FILES, local_folder

OLD, NEW = "a" * 40, "b" * 40
FILES = ("config.json", "model.safetensors", "README.md", "model.fp16.safetensors", "onnx/model.safetensors")


@pytest.fixture
async def hub(tmp_path, monkeypatch):
    """Its main branch moves on after the first file. Each file holds the name of its commit."""
    hub = SimpleNamespace(main=OLD, lists=True, contents={}, faults={})

    async def file(request):
        if fault := hub.faults.get((request.method, request.match_info["name"])):
            return fault(request)
        commit = request.match_info["revision"].replace("main", hub.main)
        if request.method == "GET":
            hub.main = NEW
        body = hub.contents.get(request.match_info["name"], commit.encode())
        etag = hashlib.sha1(f"{commit}{request.match_info['name']}".encode()).hexdigest()
        return web.Response(body=body, headers={"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    async def tree(request):
        entries = [
            {"type": "file", "path": name, "size": len(hub.contents.get(name, OLD)), "oid": name} for name in FILES
        ]
        return web.json_response(entries) if hub.lists else web.Response(status=404)

    async def branch(request):
        return web.json_response({"id": "org/model", "sha": hub.main})

    application = web.Application()
    application.router.add_get("/org/model/resolve/{revision}/{name:.*}", file)
    application.router.add_get("/api/models/org/model/tree/{revision}", tree)
    application.router.add_get("/api/models/org/model/revision/main", branch)
    async with TestServer(application) as server:
        url = f"http://127.0.0.1:{server.port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield hub


async def test_all_files_come_from_one_commit(hub):
    folder = await asyncio.to_thread(local_folder, "org/model", WEIGHT_FILES)
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"config.json": OLD, "model.safetensors": OLD}


def refuse(request):
    return web.Response(status=403)


def hang_up(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(("method", "fault"), [("HEAD", refuse), ("GET", refuse), ("GET", hang_up)])
async def test_a_failed_download_names_the_model_and_can_be_repeated(hub, method, fault):
    hub.faults = {(method, "model.safetensors"): fault}
    with pytest.raises(InputError, match="cannot download 'org/model': try again"):
        await asyncio.to_thread(local_folder, "org/model", WEIGHT_FILES)
    hub.faults = {}
    folder = await asyncio.to_thread(local_folder, "org/model", WEIGHT_FILES)
    assert (folder / "model.safetensors").read_text() == NEW


async def test_weights_that_the_hub_did_not_list_are_blamed_on_the_download(hub, tmp_path):
    hub.lists = False
    folder = await asyncio.to_thread(local_folder, "org/model", WEIGHT_FILES)
    with pytest.raises(InputError, match="the download failed: try again"):
        write_untied(folder, tmp_path, {"lm_head.weight": "model.embed_tokens.weight"})


async def test_an_update_is_compared_with_the_weights_of_a_partly_downloaded_model(hub, tmp_path, caplog):
    hub.contents = {"config.json": b"{}", "model.safetensors": save({"kept": np.zeros(1), "lost": np.zeros(1)})}
    await asyncio.to_thread(local_folder, "org/model", WEIGHT_FILES)
    save_file({"kept": np.ones(1)}, tmp_path / "model.safetensors")
    await asyncio.to_thread(FolderTransport(None, tmp_path).warn_of_missing_tensors, "org/model")
    assert "lacks 1 of the model's tensors, such as lost" in caplog.text
