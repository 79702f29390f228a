#!/usr/bin/env python3
"""OpenVINO GenAI behind as much of OpenAI's API as `flowrig bench --url` needs.

openvino_server.py FOLDER PORT GROUP

A reply is one event at its end, so the peer pays nothing for streaming, and only its throughput means anything.
"""

import itertools
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy
import openvino
import openvino_genai

arrivals: queue.Queue[tuple[dict[str, Any], queue.Queue[int]]] = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(json.dumps({"data": [{"id": "openvino"}]}))

    def do_POST(self) -> None:
        count: queue.Queue[int] = queue.Queue()
        arrivals.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), count))
        event = {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": count.get()}}
        self.answer(f"data: {json.dumps(event)}\n\n")

    def answer(self, text: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main() -> None:
    folder, port, group = sys.argv[1:]
    # Quantizing the activations too, in groups of this size, is faster than the defaults.
    properties = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": int(group)}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 4
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = True
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    threading.Thread(target=Server(("127.0.0.1", int(port)), Handler).serve_forever, daemon=True).start()
    running: dict[Any, queue.Queue[int]] = {}
    ids = itertools.count()
    while True:
        while not running or not arrivals.empty():
            body, count = arrivals.get()
            prompt = openvino.Tensor(numpy.array([body["prompt"]], dtype=numpy.int64))
            config = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            running[pipeline.add_request(next(ids), prompt, config)] = count
        pipeline.step()
        for handle in [handle for handle in running if handle.get_status().name != "RUNNING"]:
            running.pop(handle).put(len(handle.read_all()[0].generated_ids))


if __name__ == "__main__":
    main()
