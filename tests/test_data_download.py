"""The real download clients, tested against a mock server on the loopback address."""

import json
import multiprocessing
import re
import shutil
import socket
import time
from dataclasses import replace
from hashlib import md5, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from data_helpers import (
    CIFAR_CLASSES,
    CIFAR_TEST,
    CIFAR_TRAIN,
    make_cifar_files,
    make_cifar_images,
    make_idx_files,
    write_files,
)
from helpers import write_shard
from huggingface_hub import constants

from steadylearn.data import cache, download
from steadylearn.data.cache import get_cache_directory
from steadylearn.data.catalog import BENCHMARKS
from steadylearn.data.sources import load_dataset
from steadylearn.errors import InputError

ARCHIVE_NAME, COMMIT_HASH = "cifar-10-binary.tar.gz", "c0" * 20
ERROR_PAGE = b"<html>Sign in to use this network</html>"
TIMEOUT_SECONDS = 10
FAULTS = ["404", "truncated", "error page", "corrupt"]


class MockRequestHandler(BaseHTTPRequestHandler):
    """Serves as the Hub under /api and /datasets, and as the authors' server under /authors."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        host, name = "authors" if "/authors/" in path else "hub", path.rpartition("/")[2]
        fault, content = server.faults[host], server.files.get(name)
        if fault == "error page":
            return self.send_body(200, ERROR_PAGE)
        if fault == "404" or (content is None and not path.startswith("/api/datasets")):
            return self.send_body(404, ERROR_PAGE)
        if content is None:
            return self.send_body(200, json.dumps(self.describe_repository(path)).encode())
        checksum = f'"{sha256(content).hexdigest()}"'
        headers = {"X-Repo-Commit": COMMIT_HASH, "X-Linked-Etag": checksum, "X-Linked-Size": len(content)}
        if fault == "redirect" and not path.startswith("/moved"):
            return self.send_body(302, b"", headers | {"Location": f"{server.base_url}/moved{path}"})
        if self.command == "GET":
            server.downloads.append(name)
        faulty_bodies = {"truncated": content[: len(content) // 2], "corrupt": ERROR_PAGE.ljust(len(content))}
        return self.send_body(
            200, faulty_bodies.get(fault, content), headers | {"Content-Length": len(content)}
        )

    do_HEAD = do_GET

    def describe_repository(self, path):
        shards = {f"data/{name}": data for name, data in self.server.files.items() if "parquet" in name}
        if "/tree/" in path:
            return [
                {"type": "file", "path": name, "size": len(shards[name]), "oid": COMMIT_HASH}
                for name in shards
            ]
        return {
            "id": "uoft-cs/cifar10",
            "sha": COMMIT_HASH,
            "siblings": [{"rfilename": name} for name in shards],
        }

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    source_directory = tmp_path / "published"
    write_files(source_directory / ARCHIVE_NAME, make_cifar_files(10))
    for split, labels in {"train": CIFAR_TRAIN, "test": CIFAR_TEST}.items():
        write_shard(source_directory / f"{split}.parquet", make_cifar_images(labels), labels, CIFAR_CLASSES)
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockRequestHandler)
    server.base_url = base_url = f"http://127.0.0.1:{server.server_port}"
    server.files = {path.name: path.read_bytes() for path in source_directory.iterdir()} | make_idx_files()
    server.faults, server.downloads = {"hub": None, "authors": None}, []

    for name, sizes in {"cifar10": (5, 2), "fashion-mnist": (3, 2)}.items():
        filenames = [url.rpartition("/")[2] for url in BENCHMARKS[name].original_files]
        checksums = {
            f"{base_url}/authors/{filename}": md5(server.files[filename]).hexdigest()
            for filename in filenames
        }
        monkeypatch.setitem(
            BENCHMARKS,
            name,
            replace(BENCHMARKS[name], class_count=3, split_sizes=sizes, original_files=checksums),
        )
    checksum = md5(make_idx_files(gzipped=False)["t10k-labels-idx1-ubyte"]).hexdigest()
    monkeypatch.setattr("steadylearn.data.layouts.benchmarks.FASHION_TEST_LABELS_MD5", checksum)
    for constant, value in {
        "ENDPOINT": base_url,
        "HUGGINGFACE_CO_URL_TEMPLATE": base_url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_ETAG_TIMEOUT": TIMEOUT_SECONDS,
        "HF_HUB_DOWNLOAD_TIMEOUT": TIMEOUT_SECONDS,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, constant, value)
    monkeypatch.setenv("STEADYLEARN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.005)))

    def resolve_mock_server_only(host, port, *arguments, resolve=socket.getaddrinfo, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"The test tried to reach {host}:{port}.")
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_server_only)
    Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield server
    stop_server(server)


def stop_server(server):
    server.shutdown()
    server.server_close()


def assert_cifar10_loads():
    dataset = load_dataset("cifar10")
    assert (dataset.classes, dataset.test.labels.tolist()) == (CIFAR_CLASSES, CIFAR_TEST)
    assert np.array_equal(dataset.train.images, make_cifar_images(CIFAR_TRAIN))


@pytest.mark.parametrize("fault", [None, "redirect"])
@pytest.mark.parametrize("host", ["hub", "authors"])
def test_either_source_suffices_and_is_downloaded_once(host, fault, server, tmp_path):
    server.faults = {"hub": "404", "authors": "404"} | {host: fault}
    assert_cifar10_loads()
    assert sorted(server.downloads) == (
        ["test.parquet", "train.parquet"] if host == "hub" else [ARCHIVE_NAME]
    )
    stop_server(server)
    for directory in (tmp_path / "hub", get_cache_directory() / "downloads"):
        shutil.rmtree(directory, ignore_errors=True)
    assert_cifar10_loads()


@pytest.mark.parametrize("fault", FAULTS)
def test_failure_names_the_files_to_download_and_leaves_no_cache_entry(fault, server):
    server.faults = {"hub": fault, "authors": fault}
    directory = re.escape(str(get_cache_directory() / "downloads/cifar10"))
    with pytest.raises(
        InputError, match=f"Save .*{ARCHIVE_NAME}, or .*uoft-cs/cifar10, in the directory {directory} "
    ):
        load_dataset("cifar10")
    assert {path.name for path in get_cache_directory().rglob("*") if path.is_file()} <= {"lock"}
    server.faults["hub"] = None
    assert_cifar10_loads()


def test_corrupt_hub_file_falls_back_to_the_authors_server(server):
    server.faults["hub"] = "corrupt"
    assert_cifar10_loads()
    assert server.downloads[-1] == ARCHIVE_NAME


@pytest.mark.parametrize("files", [[ARCHIVE_NAME], ["train.parquet", "test.parquet"]])
def test_files_in_the_download_directory_load_offline(files, server):
    stop_server(server)
    with pytest.raises(InputError) as error_info:
        load_dataset("cifar10")
    directory = Path(re.search("in the directory (.*) and run again", str(error_info.value))[1])
    write_files(directory, {files[0]: ERROR_PAGE})
    with pytest.raises(InputError, match="Download directory: Cannot read"):
        load_dataset("cifar10")
    assert (directory / files[0]).read_bytes() == ERROR_PAGE
    write_files(directory, {file: server.files[file] for file in files})
    assert_cifar10_loads()


def test_incomplete_copy_is_rejected(server):
    stop_server(server)
    write_files(get_cache_directory() / "downloads/cifar10", {"train.parquet": server.files["train.parquet"]})
    with pytest.raises(InputError, match="5 training and 0 test images, expected 5 and 2"):
        load_dataset("cifar10")


def test_copy_with_the_wrong_class_count_is_rejected(server, monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "cifar10", replace(BENCHMARKS["cifar10"], class_count=4))
    with pytest.raises(InputError, match="3 classes, expected 4"):
        load_dataset("cifar10")


def test_multi_file_download_skips_existing_files(server):
    server.faults["hub"] = "404"
    write_files(get_cache_directory() / "downloads/fashion-mnist", dict(list(server.files.items())[-2:]))
    assert load_dataset("fashion-mnist").classes == ["T-shirt/top", "Dress", "Ankle boot"]
    assert server.downloads == ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"]


def test_progress_is_shown_on_a_terminal(server, capsys, monkeypatch):
    server.faults["hub"] = "404"
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    assert_cifar10_loads()
    assert re.search(rf"{ARCHIVE_NAME}.* ([\d.]+)/\1 kB.*Decoding.*7/7", capsys.readouterr().err, re.DOTALL)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_processes_fill_the_cache_once(server, monkeypatch):
    server.faults["hub"] = "404"
    context = multiprocessing.get_context("fork")
    barrier, decode_count = context.Barrier(2), context.Value("i", 0)

    def decode_slowly(contents, directory):
        with decode_count.get_lock():
            decode_count.value += 1
        context.Event().wait(0.2)
        return cache.decode_dataset(contents, directory)

    def load_after_barrier():
        barrier.wait()
        assert_cifar10_loads()

    monkeypatch.setattr(download, "decode_dataset", decode_slowly)
    processes = [context.Process(target=load_after_barrier, daemon=True) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert (server.downloads, decode_count.value) == ([ARCHIVE_NAME], 1)
